"""Installs the servers' official wheels, and the plain-Python packages that they import, into the cache folder."""

from tests.support.packages import installed, python_path

VERSIONS = {"vllm": "0.35.0", "sglang": "1.0.1"}
# Requirements of the servers that their loading code imports. The second group would bring another torch.
_IMPORTED = (
    "aiohttp blake3 cachetools cbor2 cloudpickle fastapi ipython jsonschema msgspec openai orjson oss-harmony "
    "partial-json-parser prometheus-client py-cpuinfo pybase64 pyzmq requests sentencepiece setproctitle uvloop"
)
_IMPORTED_ALONE = (
    "apache-tvm-ffi==0.1.11 compressed-tensors==0.20.1 gguf llguidance loguru meteorjson<4 xgrammar==0.2.9"
)
# What a running server imports besides.
HTTP_IMPORTS = (
    "fastapi<0.137 ijson model-hosting-container-standards<1 prometheus-fastapi-instrumentator python-multipart "
    "uvicorn watchfiles"
)


def server_environment(server: str, more_requirements: str | None = None) -> dict[str, str]:
    """Returns the variables with which another process imports `server`, and runs it on the CPU and on loopback."""
    groups = {
        server: f"--no-deps {server}=={VERSIONS[server]}",
        **({"server-http-imports": more_requirements} if more_requirements else {}),
        "server-imports": _IMPORTED,
        "server-imports-alone": f"--no-deps {_IMPORTED_ALONE}",
    }
    paths = [installed(name, f"--only-binary=:all: {requirements}") for name, requirements in groups.items()]
    return python_path(*paths) | {
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_CACHE_ROOT": str(paths[0] / "cache"),
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_HOST_IP": "127.0.0.1",
    }
