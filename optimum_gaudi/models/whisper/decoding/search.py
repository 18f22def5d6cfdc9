"""Choosing the next tokens. Greedy decoding, sampling and reading a prompt are searches with one live beam."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .rules import NEVER, Rules, log_total
from .sampling import Sampler, seed_state

_DEAD = NEVER / 10


class Request(NamedTuple):
    """What to write for the window that a slot has encoded."""

    prompt: list[int]
    """From the start token on."""
    limit: int
    """Tokens in all, with the context and the prompt."""
    timestamps: bool = False
    context: tuple[int, ...] = ()
    """What stands before the start token."""
    until: int = 0
    """A timestamp. Whisper tends to give up on a window's last segment, and may not if that opens before this."""
    temperature: float = 0.0
    seed: int = 0

    def as_tensors(self, length: int) -> tuple[Tensor, Tensor]:
        """The arguments of `Search.restart`, on the host."""
        given = [*self.context, *self.prompt]
        settings = [len(self.context), len(given), self.limit, self.timestamps, self.until, self.temperature]
        return (
            torch.tensor(given + [0] * (length - len(given)), dtype=torch.int32),
            torch.tensor(settings + seed_state(self.seed), dtype=torch.float32),
        )


class Written(NamedTuple):
    tokens: list[int]
    """After the prompt and before the end."""
    avg_logprob: float
    no_speech_prob: float
    is_full: bool
    """Whether the limit ended it."""
    steps: int

    @classmethod
    def of(cls, report: Tensor, request: Request, end: int) -> "Written":
        """From a slot's row in what `Search.report` gave."""
        _, position, no_speech, _, logprob, length, *row = report.tolist()
        tokens = [int(token) for token in row[len(request.context) + len(request.prompt) :][: int(length)]]
        is_full = tokens[-1:] != [end]
        steps = int(position) + 1 - len(request.context)
        return cls(tokens if is_full else tokens[:-1], logprob / max(length, 1), no_speech, is_full, steps)


@dataclass
class Search:
    """The state of `S` slots with `K` beams of `L` tokens each. Scores and stopping are those of transformers."""

    settings: Tensor
    """`[S, 6]`: where the prompt starts and ends, then the request's limit, timestamps, until and temperature."""
    random: Tensor
    position: Tensor
    """`[S, 1]`: of the tokens that are fed next."""
    done: Tensor
    no_speech: Tensor
    tokens: Tensor
    """`[S, K, L]`."""
    seen: Tensor
    """`[S, K, L * K]`: the columns of the cache that each beam descends from. The cache itself is never reordered."""
    sums: Tensor
    """`[S, K, 2]`: a beam's log probability among all tokens, which ranks it, and among the allowed ones."""
    finished: Tensor
    """`[S, K]`: the best scores of beams that have ended."""
    best: Tensor
    """`[S, 3 + L]`: the best of those, with its log probability, its length and its tokens."""

    @classmethod
    def idle(cls, slots: int, beams: int, length: int, device: torch.device) -> "Search":
        def zeros(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.zeros(slots, *shape, dtype=dtype, device=device)

        real, whole = torch.float32, torch.int32
        return cls(
            settings=zeros(real, 6),
            random=zeros(whole, 3),
            position=zeros(whole, 1),
            done=~zeros(torch.bool, 1),
            no_speech=zeros(real, 1),
            tokens=zeros(whole, beams, length),
            seen=zeros(torch.bool, beams, length * beams),
            sums=zeros(real, beams, 2),
            finished=zeros(real, beams),
            best=zeros(real, 3 + length),
        )

    def first(self, slots: int) -> "Search":
        """Views of the leading slots."""
        return self if slots == len(self.done) else Search(*(each[:slots] for each in vars(self).values()))

    def restart(self, slot: Tensor, tokens: Tensor, settings: Tensor) -> None:
        """The context is in the first beam's columns of the cache already."""
        beams, start = self.tokens.shape[1], settings[:1].int()
        columns = _range(self.seen.shape[2], tokens)
        chosen = _range(len(self.done), tokens) == slot.int()
        for tensor, fresh in (
            (self.settings, settings[:6]),
            (self.random, settings[6:].int()),
            (self.position, start),
            (self.done, start < 0),
            (self.tokens, tokens),
            (self.seen, (columns < start * beams) & (columns // beams * beams == columns)),
            (self.sums, (_range(beams, tokens)[:, None] > 0).float() * NEVER),
            (self.finished, torch.full_like(settings[:1], NEVER)),
            (self.best, torch.full_like(settings[:1], NEVER)),
        ):
            tensor.copy_(torch.where(chosen.view(-1, *[1] * (tensor.ndim - 1)), fresh, tensor))

    def feed(self) -> tuple[Tensor, Tensor]:
        """Each beam's latest token `[S, K]`, and the column of the cache that it goes to and from now on sees."""
        beams = self.tokens.shape[1]
        columns = self.position * beams + _range(beams, self.tokens)
        self.seen.copy_(self.seen | (_range(self.seen.shape[2], self.tokens) == columns[..., None]))
        return self.tokens.gather(2, self.position[:, None].expand(-1, beams, 1).long())[..., 0].long(), columns.long()

    def advance(self, logits: Tensor, rules: Rules, sampler: Sampler | None, no_speech: int | None) -> None:
        """Add a token to each beam, given the `logits` `[S, K, V]` of what was fed."""
        (_, beams, length), position = self.tokens.shape, self.position
        start, begin, limit, timed, until = self.settings[:, :5].int().split(1, dim=1)
        count, places = position + 1 - begin, _range(length, position)
        is_written = (places >= begin) & (places <= position)
        is_text = self.tokens >= rules.timestamps.stop  # An added token's id would pass for a late timestamp.
        written = torch.where(is_written[:, None], torch.where(is_text, 0, self.tokens), -1)
        recent = torch.cat([position - 1, position], 1).clamp(min=0)[:, None].expand(-1, beams, -1).long()
        largest = written.float().amax(-1, keepdim=True).int()
        history = written.gather(2, recent), largest, count[:, None]
        scores = rules.allowed(logits, *history, timed[:, None] > 0, until[:, None])
        logprobs = scores.log_softmax(-1)
        if no_speech is not None:
            here = logprobs[:, 0, no_speech : no_speech + 1].exp()
            self.no_speech.copy_(torch.where((position == start) & ~self.done, here, self.no_speech))

        ranked, chosen = self._candidates(logits, scores, logprobs, sampler, count < 0)
        parents, tokens = chosen // logits.shape[-1], chosen - chosen // logits.shape[-1] * logits.shape[-1]
        gained = torch.where(count < 0, 0.0, logprobs.flatten(1).gather(1, chosen.long()))
        sums = torch.stack([ranked, self.sums[..., 1].gather(1, parents.long()) + gained], -1)
        rows = torch.where((places == position + 1)[:, None], tokens[..., None], _take(self.tokens, parents))
        ends = ((tokens == rules.end) | (position + 2 >= limit)) & (count >= 0)
        self._finish(sums[:, :beams], rows[:, :beams], ends[:, :beams] & ~self.done, (count + 1).clamp(min=1).float())

        running, kept = torch.where(ends, NEVER, ranked).topk(beams)
        self.sums.copy_(torch.cat([running[..., None], _take(sums, kept)[..., 1:]], -1))
        self.tokens.copy_(_take(rows, kept))
        self.seen.copy_(_take(self.seen, parents.gather(1, kept)))
        may_improve = running[:, :1] / (count + 1).clamp(min=1) > self.finished[:, -1:]
        self.done.copy_(self.done | ~(may_improve & (running[:, :1] > _DEAD)))
        position.add_((~self.done).int())

    def report(self) -> Tensor:
        """All that the host needs, in one tensor. Its first column says which slots are done."""
        return torch.cat([self.done.float(), self.position.float(), self.no_speech, self.best], 1)

    def _candidates(
        self, logits: Tensor, scores: Tensor, logprobs: Tensor, sampler: Sampler | None, is_given: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The best continuations' sums, and their indices into `[K * V]`. Twice as many as beams, as some may end."""
        if (beams := logits.shape[1]) == 1:
            ranked, chosen = logprobs[:, 0].topk(1)
        else:
            ranked, chosen = (scores - log_total(logits) + self.sums[..., :1]).flatten(1).topk(2 * beams)
        alone, is_alone = self.tokens[:, 0].gather(1, self.position.long() + 1), is_given
        if sampler is not None:
            temperature = self.settings[:, 5:]
            drawn = sampler(logprobs[:, 0], temperature, self.random)
            # Rounding in a cumulative sum could land on a banned token.
            drawn = torch.where(logprobs[:, 0].gather(1, drawn) > _DEAD, drawn, chosen[:, :1])
            alone, is_alone = torch.where(is_given, alone, drawn.int()), is_given | (temperature > 0)
        only_the_first = (_range(chosen.shape[1], chosen) > 0).float() * NEVER
        return torch.where(is_alone, only_the_first, ranked), torch.where(is_alone, alone, chosen.int())

    def _finish(self, sums: Tensor, rows: Tensor, ends: Tensor, length: Tensor) -> None:
        scores = torch.where(ends & (sums[..., 0] > _DEAD), sums[..., 0] / length, NEVER)
        top, which = scores.topk(1)
        fresh = torch.cat([top, _take(sums, which)[..., 1], length, _take(rows, which)[:, 0].float()], 1)
        self.best.copy_(torch.where(top > self.best[:, :1], fresh, self.best))
        self.finished.copy_(torch.cat([self.finished, scores], 1).topk(scores.shape[1])[0])


def _take(tensor: Tensor, beams: Tensor) -> Tensor:
    """Of `[S, K, N]`, the `beams` `[S, C]` of each slot."""
    return tensor.gather(1, beams.long()[..., None].expand(-1, -1, tensor.shape[2]))


def _range(length: int, beside: Tensor) -> Tensor:
    return torch.arange(length, dtype=torch.int32, device=beside.device)
