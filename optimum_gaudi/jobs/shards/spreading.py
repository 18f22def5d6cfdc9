"""How a job runs: here as a whole, as one shard, or as shards that are merged at once."""

import os
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ... import stores
from ...data.corpora.inputs import EACH, Inputs, each_channel
from ...data.utterance import Utterance
from ...errors import UsageError
from ...log import logger
from ..destinations import only_looking
from ..work import Work
from .cluster import LOCAL, run_on_cluster
from .merging import StoredRun
from .publishing import is_one_file, local_copy
from .ranks import Ranks
from .running import Plan, ShardRun
from .split import Shard, Split
from .store import Store

Place = str | os.PathLike[str] | None
Summary = dict[str, Any]


@dataclass(frozen=True)
class Spread:
    overwrite: bool = False
    shard: Shard | None = None
    dask: str | None = None
    ranks: Ranks | None = None

    @classmethod
    def of(cls, flags: dict[str, Any]) -> "Spread":
        """From those of `flags` that say so, which are removed."""
        shard, dask, ranks = (flags.pop(name, None) for name in ("shard", "dask", "ranks"))
        if sum(each is not None for each in (shard, dask, ranks)) > 1:
            raise UsageError("--shard, --dask and torchrun each divide the job. Use one of them.")
        return cls(flags.pop("overwrite", False), None if shard is None else Shard.of(shard), dask, ranks)

    def run(self, work: Work, output: Place) -> Summary:
        place = None if output is None else stores.checked(output)
        if (place or self.dask) and not all(job.settings for job in work.jobs):
            raise UsageError("An output is kept with the digest of its model's files. Pass the model's folder or name.")
        if self.shard:
            return self._as_a_shard(work, self.shard, place)
        if self.ranks and self.ranks.rank:
            return self._follow(work, self.ranks, place)
        work.check(path := None if place is None else Path(place))
        inputs = work.inputs()
        work.check(path, len(inputs.units) > 1 or len(inputs.clips) < len(inputs.units))
        is_divided = self.dask or (self.ranks and not work.needs_one_process)
        if not is_divided and _is_on_disk(inputs, place) and not self._was_divided(work, place):
            return work.deliver(_clips_of(work, inputs), path, self.overwrite)
        summary = self._as_shards(work, inputs, place)
        return with_warnings_told(summary) if self.dask else summary

    def _was_divided(self, work: Work, place: str | None) -> bool:
        """Whether an earlier run has left shards that were not merged."""
        return not (place is None or work.needs_one_process) and os.path.isdir(self._folder(work, place, "", True))

    def _as_a_shard(self, work: Work, shard: Shard, place: str | None) -> Summary:
        if place is None or is_one_file(place):
            raise UsageError("With --shard, --output is a folder that all shards share. Name one, and merge it later.")
        _refuse_what_cannot_be_stored(work, "--shard", True)
        work.check_for_shards(Path(place))
        plan = Plan(work, (inputs := work.inputs()), Split(inputs, inputs.units), self.overwrite)
        summary = dict[str, Any](failed=[], outdated=[], warnings=[])
        for model, job in enumerate(work.jobs):
            (part := ShardRun(plan, model, shard, place, is_users=True)).run(job.load)
            for finding in part.failures:
                logger.error("%s", finding.detail)
            summary |= {"clips": part.clips, "written": part.written, "warnings": summary["warnings"] + part.warnings}
            summary["failed"] += [finding.as_row() for finding in part.failures]
        done = f"{summary['clips']} clips, {summary['written']} done now, {len(summary['failed'])} failed"
        logger.info("%s is finished: %s. Once all are, run optimum-gaudi merge %s.", shard, done, place)
        return summary

    def _follow(self, work: Work, ranks: Ranks, place: str | None) -> Summary:
        """The first process speaks for the job."""
        if not work.needs_one_process:
            plan = _new_plan(work, place, self.overwrite)
            self._own_shard(plan, self._folder(work, place, ranks.run, ranks.share_a_machine))
        ranks.finish()
        return {"failed": [], "outdated": [], "warnings": []}

    def _own_shard(self, plan: Plan, folder: str) -> None:
        shard = Shard(self.ranks.rank, self.ranks.size) if self.ranks else Shard(0, 1)
        for model, job in enumerate(plan.work.jobs):
            ShardRun(plan, model, shard, folder).run(job.load)

    def _as_shards(self, work: Work, inputs: Inputs, place: str | None) -> Summary:
        is_on_disk = _is_on_disk(inputs, place)
        _refuse_what_cannot_be_stored(work, "--dask, tar shards or a store", not is_on_disk)
        plan, ranks = _plan(work, inputs, place, self.overwrite), self.ranks
        is_here = ranks.share_a_machine if ranks else self.dask in (None, LOCAL)
        folder = self._folder(work, place, ranks.run if ranks else uuid.uuid4().hex, is_here)
        with _kept_if(place is not None, folder):
            if self.dask:
                total = run_on_cluster(self.dask, partial(_new_plan, work, place, self.overwrite), plan, folder)
            else:
                self._own_shard(plan, folder)
                total = ranks.size if ranks else 1
            if ranks:
                ranks.finish()
            runs = [StoredRun(Store(folder, model), total, bool(ranks)) for model in range(len(work.jobs))]
            if not is_on_disk:
                return merge(runs, type(work), place, self.overwrite)
            for run in runs:
                if run.header["inputs"] != plan.split.digest:
                    raise UsageError("The workers saw other inputs than this process. Run the command again.")
                run.decode = work.decoded
                run.serve(plan.split.units, range(len(run.clips)))  # type: ignore[arg-type]
            summary = work.deliver(plan.clips, None if place is None else Path(place), self.overwrite, runs)
        stores.remove(folder)  # The journal now knows what is done.
        return summary

    def _folder(self, work: Work, place: str | None, run: str, is_on_one_machine: bool) -> str:
        """A hidden one beside the output, for the shards."""
        if place is None and is_on_one_machine:
            os.makedirs(folder := os.path.join(tempfile.gettempdir(), f".optimum-gaudi-{run}"), 0o700, exist_ok=True)
            return folder
        if place is None:
            return os.path.abspath(f".optimum-gaudi-{run}")
        folder, name = stores.split(place) if is_one_file(place) else (place, work.delivery["command"])
        return stores.join(folder, f".{name}.shards")


def merge(
    runs: Sequence[StoredRun], kind: Callable[..., Work], place: str | None, overwrite: bool, **flags: Any
) -> Summary:
    """`flags` replace those of the shards' delivery."""
    clips = runs[0].clips
    work = kind([run.job_for(clips) for run in runs], runs[0].header["delivery"] | flags, {})
    if not clips:
        raise UsageError("The inputs have no clip. Check --split, if you gave one.")
    for run in runs:
        run.decode = work.decoded
    with local_copy(place) as path:
        work.check(path)
        return work.deliver(clips, path, overwrite, runs)


def with_warnings_told(summary: Summary) -> Summary:
    """For results that were made where their log may not be read."""
    if warnings := summary.get("warnings"):
        logger.warning("Warnings on the results: %d, such as: %s", len(warnings), warnings[0])
    return summary


def _clips_of(work: Work, inputs: Inputs) -> list[Utterance]:
    settings = work.jobs[0].settings
    return list(each_channel(inputs.clips)) if settings and settings.values.get("channel") == EACH else inputs.clips


def _is_on_disk(inputs: Inputs, place: str | None) -> bool:
    return not (inputs.is_streamed or stores.is_url(place))


def _new_plan(work: Work, place: str | None, overwrite: bool) -> Plan:
    return _plan(work, work.inputs(), place, overwrite)


def _plan(work: Work, inputs: Inputs, place: str | None, overwrite: bool) -> Plan:
    """Shards that are merged at once leave out what the output has. It stays as it is until they have all ended."""
    if not _is_on_disk(inputs, place):
        if place and not overwrite and is_one_file(place):
            _refuse_a_foreign_file(place)
        return Plan(work, inputs, Split(inputs, inputs.units), overwrite)
    with only_looking(), ExitStack() as stack:
        outputs = work.outputs(
            stack, clips := _clips_of(work, inputs), None if place is None else Path(place), overwrite
        )
    due = {id(clip) for output in outputs for clip in output.todo}
    split = Split(inputs, [clip for clip in clips if id(clip) in due])
    return Plan(work, inputs, split, overwrite, [output.kept_options for output in outputs], clips)


def _refuse_a_foreign_file(place: str) -> None:
    """Now, and not after hours of work."""
    folder, name = stores.split(place)
    with stores.reaching(place) as files:
        if files.exists(place) and not files.exists(stores.join(folder, f".{name}.journal")):
            raise UsageError(f"{place} already exists. Choose another --output, or add --overwrite.")


def _refuse_what_cannot_be_stored(work: Work, cause: str, lacks_the_audio: bool) -> None:
    if flag := work.needs_one_process or (lacks_the_audio and work.delivery.get("cut") and "--cut"):
        raise UsageError(f"{flag} cannot be used with {cause}. Run it as one job, on files.")


@contextmanager
def _kept_if(is_wanted: bool, folder: str) -> Iterator[None]:
    try:
        yield
    finally:
        if not is_wanted:
            stores.remove(folder)
