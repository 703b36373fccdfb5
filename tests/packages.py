from tests.support.packages import installed

__all__ = ["installed"]
