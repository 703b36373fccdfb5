"""Compiles a module's source with its uses of CUDA, such as `torch.cuda` and `device="cuda"`, rewritten for the CPU.

The result refers to the global `STAND_INS`, which the import hook supplies. Line numbers stay as they are, so
tracebacks and `inspect.getsource` show the real text.
"""

import ast
import re
from types import CodeType

STAND_INS = "__cpu_stand_ins__"

# Dotted name in the source -> attribute of the stand-ins.
_REPLACED = {
    "torch.cuda": "cuda",
    "torch.compile": "eager",
    "torch.jit.script": "eager",
    "torch.distributed.all_gather": "all_gather",
    "torch.distributed.batch_isend_irecv": "batch_isend_irecv",
}
_LAST_PARTS = {name.rpartition(".")[2] for name in _REPLACED}
_WORDS_TO_RETARGET = [word.encode() for word in ("cuda", "pin_memory", "record_stream", *_REPLACED)]


def needs_retargeting(source: bytes) -> bool:
    """Tells, by a quick search of the text, whether the source may have anything to rewrite."""
    return any(word in source for word in _WORDS_TO_RETARGET)


def compile_retargeted(source: bytes, path: str, *, claim_cuda: bool) -> CodeType:
    """Returns the rewritten module's code. With `claim_cuda`, its `.is_cuda` checks are also true of CPU tensors."""
    tree = _Retarget(claim_cuda).visit(ast.parse(source, path))
    return compile(tree, path, "exec", dont_inherit=True)


def _is_constant(node: ast.AST, value: object) -> bool:
    return isinstance(node, ast.Constant) and node.value == value


def _stand_in(name: str, at: ast.AST) -> ast.Attribute:
    owner = ast.copy_location(ast.Name(STAND_INS, ast.Load()), at)
    return ast.copy_location(ast.Attribute(owner, name, ast.Load()), at)


class _Retarget(ast.NodeTransformer):
    def __init__(self, claim_cuda: bool) -> None:
        self.claim_cuda = claim_cuda

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if node.value == "cuda":
            node.value = "cpu"
        elif isinstance(node.value, str) and re.fullmatch(r"torch\.cuda\.\w+Tensor", node.value):
            node.value = node.value.replace(".cuda", "")  # optimizers compare Tensor.type() with these
        return node

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        if len(node.values) == 2 and _is_constant(node.values[0], "cuda:"):
            return ast.copy_location(ast.Constant("cpu"), node)
        return self.generic_visit(node)

    def visit_keyword(self, node: ast.keyword) -> ast.AST:
        if node.arg == "pin_memory":
            node.value = ast.copy_location(ast.Constant(False), node.value)
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if isinstance(method := node.func, ast.Attribute):
            if method.attr in ("cuda", "pin_memory"):
                method.attr, node.args, node.keywords = "cpu", [], []
            elif method.attr == "record_stream":
                return ast.copy_location(ast.Constant(None), node)
            elif method.attr == "device" and node.args and _is_constant(node.args[0], "cuda"):
                node.args, node.keywords = node.args[:1], []  # torch.device("cuda", index)
        return self.generic_visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if isinstance(node.ctx, ast.Load):
            if node.attr in _LAST_PARTS and (name := _REPLACED.get(ast.unparse(node))):
                return _stand_in(name, node)
            if node.attr == "is_cuda" and self.claim_cuda:
                node.attr = "is_cpu"
        return self.generic_visit(node)
