"""The teacher's forward pass with the target forced, on a batch of pairs whose tokens are packed."""

from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from attnkern._decoding.output import logit_rows
from attnkern._decoding.packing import Packing
from attnkern._decoding.products import linear
from attnkern._decoding.seq2seq.blocks import AttentionPass, FeedForwardPass, StackPass, attend, encode, feed_forward
from attnkern._decoding.teacher import Teacher
from attnkern._decoding.tokens import Pair
from attnkern._decoding.transfer import upload


class Batch:
    encoded: StackPass
    decoded: StackPass

    def __init__(self, teacher: Teacher, pairs: Sequence[Pair], backend: str) -> None:
        self.teacher, self.network, self.pairs, self.backend = teacher, teacher.network, pairs, backend
        self.source_lengths = [len(pair.source) for pair in pairs]
        self.target_lengths = [len(pair.target) for pair in pairs]
        self.sources = Packing.of_lengths(self.source_lengths, teacher.device)
        self.targets = Packing.of_lengths(self.target_lengths, teacher.device)
        self.mask = self.sources.mask[:, None, None]
        self._source_ids = self._flat([pair.source for pair in pairs])

    def words(self) -> Tensor:
        """The sources' token embeddings `[N, width]`, which the gradients are taken at."""
        return self.network.encoder.words(self._source_ids)

    def baseline(self) -> Tensor:
        return self.network.encoder.words(self._flat([self.teacher.baseline(pair.source) for pair in self.pairs]))

    def encode(self, words: Tensor) -> Tensor:
        """The encoder's output `[N, width]`."""
        self.encoded = encode(self.network.encoder, self._source_ids, words, self.sources, self.backend)
        return self.network.encoder.final(self.encoded.last)

    def decode(self, memory: Tensor, visit: Callable[[AttentionPass, FeedForwardPass], None] | None = None) -> Tensor:
        """What the output layer reads, `[P, width]`. `visit` sees the last two blocks of each layer."""
        stack, packing = self.network.decoder, self.targets
        shifted = self._flat([[self.teacher.rules.start, *pair.target[:-1]] for pair in self.pairs])
        ids = packing.pad(shifted[:, None])[..., 0]
        x = packing.pack(stack.embed(ids, 0))
        bias, source = stack.bias(0, ids.shape[1]), (memory, self.sources)
        blocks: list[AttentionPass | FeedForwardPass] = []
        for layer in stack.layers:
            assert layer.cross is not None
            # No mask is needed, as a target's padding comes after all of its tokens.
            x, self_attn = attend(layer.self_attn, x, packing, is_causal=True, bias=bias, backend=self.backend)
            x, cross = attend(layer.cross, x, packing, source, attn_mask=self.mask, backend=self.backend)
            x, mlp = feed_forward(layer.feed_forward, x)
            if visit is not None:
                visit(cross, mlp)
            if memory.requires_grad:
                blocks += [self_attn, cross, mlp]
        self.decoded = StackPass(memory, blocks, x)
        return stack.final(x)

    def logits(self, states: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """In parts of bounded size: the logits `[p, vocabulary]`, and the target tokens `[p, 1]`."""
        weight, bias = self.network.output_weight, self.network.output_bias
        size = logit_rows(len(weight), weight.device)
        wanted = self._flat([pair.target for pair in self.pairs])[:, None]
        return zip((linear(x, weight, bias) for x in states.split(size)), wanted.split(size), strict=True)

    def _flat(self, sequences: Sequence[Sequence[int]]) -> Tensor:
        return upload([token for sequence in sequences for token in sequence], self.teacher.device)
