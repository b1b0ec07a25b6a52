"""The cap on the scores, and its derivative.

The card's own `tanh` instruction is right to 11 bits, too few for a score of 50. `1 - 2 / (exp(2z) + 1)` cancels near
0, where a large cap puts every score. So a polynomial serves small arguments, and that formula the others.
"""

import triton
import triton.language as tl

_TWO_LOG2_E = tl.constexpr(2.8853900817779268)


@triton.jit
def softcap(products: tl.tensor, gain: tl.tensor, exact: tl.constexpr) -> tl.tensor:
    """`tanh(gain * products)`, to float32's last bits if `exact` and else to 17. The cap then acts as the scale."""
    z = products * gain
    square, power = z * z, tl.exp2(products * (gain * _TWO_LOG2_E))
    if exact:  # a least-squares fit of (tanh(z) / z - 1) / square, up to a square of 0.4
        fit = tl.fma(tl.fma(square, -0.00564695402, 0.0205882086), square, -0.0537244334)
        fit = tl.fma(tl.fma(fit, square, 0.13331262), square, -0.333332753)
        capped = tl.where(square < 0.4, tl.fma(z, fit * square, z), 1 - 2 / (power + 1))
    else:
        root = tl.rsqrt(tl.fma(power, 0.5, 0.5))  # one instruction, where a division is several
        capped = tl.where(square < 1 / 256, z * tl.fma(square, -1 / 3, 1.0), tl.fma(-root, root, 1.0))
    return capped


@triton.jit
def softcap_backward(capped: tl.tensor, grad: tl.tensor) -> tl.tensor:
    """From the gradient of the capped score to that of `scale · q·k`."""
    return grad * tl.fma(-capped, capped, 1.0)
