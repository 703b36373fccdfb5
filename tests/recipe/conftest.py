import pytest

BASE = "model: {path: org/model}\ndata: {path: org/data}\n"


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a recipe below a fresh working directory, after the required keys unless `base` replaces them."""
    monkeypatch.chdir(tmp_path)

    def write(text="", name="recipe.yaml", base=BASE):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(base + text, encoding="utf-8")
        return path

    return write
