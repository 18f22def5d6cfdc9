"""A corpus as tar shards, written by the formats' own libraries where those can be had."""

import io
import json
import os
import tarfile


def tar_of(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, content in members.items() if isinstance(members, dict) else members:
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def write_webdataset(clips, folder, size):
    import webdataset

    with webdataset.ShardWriter(str(folder / "speech-%03d.tar"), maxcount=size, verbose=0) as writer:
        for clip in clips:
            with open(clip.audio, "rb") as file:
                writer.write({"__key__": clip.id, clip.audio.rpartition(".")[2]: file.read(), "txt": clip.text})


def write_shar(clips, folder, size, format="wav"):
    import lhotse

    cuts = [lhotse.Recording.from_file(clip.audio, clip.id).to_cut() for clip in clips]
    for cut, clip in zip(cuts, clips, strict=True):
        cut.supervisions = [lhotse.SupervisionSegment(cut.id, cut.recording_id, 0, cut.duration, text=clip.text)]
    lhotse.CutSet.from_cuts(cuts).to_shar(folder, {"recording": format}, shard_size=size)


def write_nemo(clips, folder, size):
    rows = []
    for number, first in enumerate(range(0, len(clips), size)):
        with tarfile.open(folder / f"audio_{number}.tar", "w") as archive:
            for clip in clips[first : first + size]:
                archive.add(clip.audio, name := os.path.basename(clip.audio))
                rows.append({"audio_filepath": name, "duration": clip.duration, "text": clip.text, "shard_id": number})
    (folder / "tarred_audio_manifest.json").write_text("".join(json.dumps(row) + "\n" for row in rows))


WRITERS = {"WebDataset": write_webdataset, "Shar": write_shar, "NeMo": write_nemo}
