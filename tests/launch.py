from tests.support.ranks import ROOT

__all__ = ["ROOT"]
