"""The Fourier transform."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ranvier.graph.facts import Facts
from ranvier.graph.op import Op
from ranvier.graph.types import Array, TensorType, f32, f64


@dataclass(frozen=True)
class Fourier(Op):
    """The unscaled forward transform along the last axis, on real and imaginary parts.

    Swapping the two parts going in and coming out gives the unscaled inverse.
    """

    def infer(
        self, facts: Facts, real: TensorType, imaginary: TensorType
    ) -> tuple[TensorType, ...]:
        real.expect_dtype(f32, f64)
        imaginary.expect_dtype(real.dtype)
        facts.require(real.expect_axis(real.rank - 1) >= 1, because="a transform needs a sample")
        shape = facts.same_shape(real.shape, imaginary.shape, because="the parts must agree")
        return (real.with_shape(*shape),) * 2

    def reference(self, real: Array, imaginary: Array) -> tuple[Array, Array]:
        spectrum = np.fft.fft(real.astype(f64) + 1j * imaginary.astype(f64))
        return spectrum.real.astype(real.dtype), spectrum.imag.astype(real.dtype)
