"""LiteRT's Python API: import from `ranvier.litert` in place of `ai_edge_litert.interpreter`."""

from ranvier.litert.interpreter import Interpreter, OpResolverType, SignatureRunner, load_delegate

__all__ = ["Interpreter", "OpResolverType", "SignatureRunner", "load_delegate"]
