"""Windows of many callers in a CTC model's batches."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import filterfalse
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ...data.audio.waveforms import Clip
from ...data.batching.buckets import Shape, round_up_to_ladder
from ...errors import UsageError, import_extra, some_of
from ...models.whisper.prompts import code_of_name
from ..options import DecodingOptions
from ..sharing import Line, Ticket
from ..transcript import Transcript
from .decoding import Transcription
from .engine import CTCEngine
from .search.scorer import can_spell

_WIDTHS_PER_DOUBLING = 2
# Where a new shape is free, a row shares a batch only with those that are this close in length.
_MOST_PADDING = 1.5
_MANY = 1 << 20


class _Piece(NamedTuple):
    start: int
    samples: int
    features: NDArray[Any]


class _Ticket(Ticket):
    def __init__(self, engine: CTCEngine, clip: Clip, transcription: Transcription) -> None:
        super().__init__()
        self._engine, self._clip, self._end, self.transcription = engine, clip, 0, transcription
        self.rows_in_work = 0

    def pieces(self) -> Iterator[_Piece]:
        for start, samples in self._engine.windows(self._clip):
            self._end = start + len(samples)
            yield _Piece(start, len(samples), self._engine.frontend.features(samples))

    @property
    def is_on_device(self) -> bool:
        return self.rows_in_work > 0

    def news(self) -> str:
        return self.transcription.news()

    def result(self) -> Transcript:
        return self.transcription.result(self._end / self._engine.sampling_rate)


class CTCLine(Line):
    def __init__(self, engine: CTCEngine) -> None:
        super().__init__()
        self._engine, self.rows, rate = engine, engine.rows_for(engine.window, _MANY), engine.sampling_rate
        self.language = engine.language
        engine.wants_choices = True  # Any request may bring hotwords.
        widths = [min(rate, engine.longest_row)]
        while widths[-1] < engine.longest_row:
            widths.append(min(round_up_to_ladder(widths[-1] + 1, rate, _WIDTHS_PER_DOUBLING), engine.longest_row))
        self._widths = widths[-(engine.runner.plan.max_graphs // 2) :]

    def warm_up(self) -> None:
        """A lone request gets a shape of one row."""
        shapes = {Shape(rows, width) for rows in (1, self.rows) for width in self._widths}
        self._engine.warm_up(shapes if self._engine.is_static else [Shape(1, self._widths[0])])

    def ticket(self, clip: Clip, options: DecodingOptions, languages: Sequence[str], divided: bool) -> Ticket:
        if options.task == "translate":
            raise UsageError("A CTC model cannot translate. Ask for a transcription, or serve Whisper.")
        if (own := self.language) and languages and not any(_is_same(each, own) for each in languages):
            raise UsageError(f"This model hears the language {own} only. Name that one, or none.")
        engine, warnings = self._engine, []
        if (options.prompt or "").strip():
            warnings.append("A CTC model takes no prompt, so it was not used. Send keywords.")
        if languages and not own:
            warnings.append("A CTC model takes no language, so it was not used. The text is in the model's own.")
        if unspelled := [phrase for phrase in options.phrases if not can_spell(phrase, engine.spelling)]:
            warnings.append(
                f"The model cannot spell {some_of([ascii(each[:50]) for each in unspelled])}, so did not use that."
            )
            options = replace(options, hotwords=list(filterfalse(set(unspelled).__contains__, options.phrases)))
        scorer = engine.scorer if options.phrases == engine.options.phrases else engine.scorer_for(options)
        ticket = _Ticket(engine, clip, engine.transcription(scorer))
        ticket.warnings = warnings
        return ticket

    def turn(self, tickets: Sequence[Any]) -> Sequence[Ticket]:
        engine, (shape, members) = self._engine, self._next_batch([each for each in tickets if each.ready])
        pieces = [ticket.ready.popleft() for ticket in members]
        for ticket in members:
            ticket.rows_in_work += 1
        rows = [piece.features for piece in pieces]
        batch = engine.frontend.collate(rows + [rows[0][:0]] * (shape.rows - len(rows)), shape.samples)
        predicted = engine.predict(batch, [piece.samples for piece in pieces])
        for ticket, piece, frames in zip(members, pieces, predicted, strict=True):
            ticket.transcription.stitcher.add(piece.start // engine.stride, frames)  # Another thread searches.
            ticket.rows_in_work -= 1
        self.counts.steps += 1
        self.counts.slot_steps += shape.rows
        self.counts.busy_slot_steps += len(pieces)
        return members

    def _next_batch(self, tickets: list[_Ticket]) -> tuple[Shape, list[_Ticket]]:
        """Its shape, and the owner of each row: the first ticket, and those nearest to it in length.

        No ticket gets a second row while another could have had a first.
        """
        engine, first = self._engine, max(tickets[0].ready[0].samples, 1)

        def distance(samples: int) -> float:
            return max(samples, first) / max(min(samples, first), 1)

        # By index, as another thread may append to a ticket's pieces.
        offers = [
            (rank, distance(ticket.ready[0].samples), ticket.ready[rank].samples, ticket)
            for ticket in tickets
            for rank in range(len(ticket.ready))
        ]
        members, longest = list[_Ticket](), 0
        for rank, ratio, samples, ticket in sorted(offers, key=lambda offer: offer[:2]):
            has_room = len(members) < engine.rows_for(max(longest, samples), _MANY)
            is_near = engine.is_static or ratio <= _MOST_PADDING or not members
            if has_room and is_near and members.count(ticket) == rank:
                members, longest = [*members, ticket], max(longest, samples)
        if not engine.is_static:
            return Shape(len(members), longest), members
        width = next(width for width in self._widths if width >= longest)
        return Shape(self.rows if len(members) > 1 else 1, width), members


def _is_same(language: str, adapter: str) -> bool:
    """Clients say "de" or "german", where MMS says "deu"; and "zh" for its "cmn-script_simplified"."""
    langcodes = import_extra("langcodes", "serve", "Comparing languages")
    try:
        tags = (code_of_name(language), adapter.partition("-")[0])
        first, second = (langcodes.standardize_tag(tag, macro=True).partition("-")[0] for tag in tags)
        return langcodes.tag_distance(first, second) <= 1
    except ValueError:
        return language == adapter
