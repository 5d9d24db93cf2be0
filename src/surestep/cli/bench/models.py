"""The parameter shapes of well-known models, so that the benchmark needs no model library."""

from __future__ import annotations

from collections.abc import Callable, Iterator

Size = tuple[int, ...]


def _normed(outputs: int, inputs: int, kernel: int) -> list[Size]:
    """A convolution and its batch norm."""
    return [(outputs, inputs, kernel, kernel), (outputs,), (outputs,)]


def _biased(outputs: int, *inputs: int) -> list[Size]:
    return [(outputs, *inputs), (outputs,)]


def mobilenet_v3_small() -> Iterator[Size]:
    # Of each block: its kernel, and its expanded, squeezed and output channels.
    blocks = [
        (3, 16, 8, 16), (3, 72, 0, 24), (3, 88, 0, 24), (5, 96, 24, 40), (5, 240, 64, 40), (5, 240, 64, 40),
        (5, 120, 32, 48), (5, 144, 40, 48), (5, 288, 72, 96), (5, 576, 144, 96), (5, 576, 144, 96),
    ]  # fmt: skip
    width = 16
    yield from _normed(width, 3, 3)
    for kernel, expanded, squeezed, outputs in blocks:
        if expanded != width:
            yield from _normed(expanded, width, 1)
        yield from _normed(expanded, 1, kernel)
        if squeezed:
            yield from _biased(squeezed, expanded, 1, 1) + _biased(expanded, squeezed, 1, 1)
        yield from _normed(outputs, expanded, 1)
        width = outputs
    yield from _normed(576, width, 1) + _biased(1024, 576) + _biased(1000, 1024)


def resnet50() -> Iterator[Size]:
    width = 64
    yield from _normed(width, 3, 7)
    for inner, blocks in (64, 3), (128, 4), (256, 6), (512, 3):
        for block in range(blocks):
            yield from _normed(inner, width, 1) + _normed(inner, inner, 3) + _normed(4 * inner, inner, 1)
            if block == 0:
                yield from _normed(4 * inner, width, 1)
            width = 4 * inner
    yield from _biased(1000, width)


def gpt2(d: int = 768) -> Iterator[Size]:
    yield from [(50257, d), (1024, d)]
    for _ in range(12):
        yield from [(d,), (d,), (d, 3 * d), (3 * d,), (d, d), (d,)]
        yield from [(d,), (d,), (d, 4 * d), (4 * d,), (4 * d, d), (d,)]
    yield from [(d,), (d,)]


def llama(d: int = 2048) -> Iterator[Size]:
    """1.24B parameters, with grouped keys and a tied head."""
    yield (128256, d)
    for _ in range(16):
        yield from [(d, d), (d // 4, d), (d // 4, d), (d, d), (4 * d, d), (4 * d, d), (d, 4 * d), (d,), (d,)]
    yield (d,)


def lora(d: int = 4096, hidden: int = 11008, rank: int = 8) -> Iterator[Size]:
    """Adapters on the seven projections of each of 32 layers: 448 small tensors."""
    for outputs, inputs in 32 * (4 * [(d, d)] + 2 * [(hidden, d)] + [(d, hidden)]):
        yield from [(rank, inputs), (outputs, rank)]


MODELS: dict[str, Callable[[], Iterator[Size]]] = {
    "mobilenet": mobilenet_v3_small,
    "resnet50": resnet50,
    "gpt2": gpt2,
    "llama": llama,
    "lora": lora,
}
