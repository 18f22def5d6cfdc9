"""The package as a user gets it: installed outside the checkout, beside the dependencies of this environment."""

import json
import re
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from .helpers import ROOT, finetune_command, read_all, stock_transcripts
from .processes import free_port
from .server.servers import Client, until

pytestmark = pytest.mark.slow


def run(*words, cwd):
    return subprocess.run([str(word) for word in words], cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_commands_work_after_installing(source, checkpoint, corpus, tmp_path):
    project = tmp_path / "project"
    for name in run("git", "ls-files", cwd=ROOT).splitlines():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, project / name)
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, project, cwd=tmp_path)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        for step in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "test"]):
            run("git", *step, cwd=project)
        requirement = f"git+{project.as_uri()}"

    home = tmp_path / "environment"
    venv.create(home, with_pip=True)
    (packages,) = home.glob("lib/*/site-packages")
    run(home / "bin/python", "-m", "pip", "install", "--no-deps", requirement, cwd=tmp_path)
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree(project)

    location = run(home / "bin/python", "-c", "import optimum_gaudi; print(optimum_gaudi.__file__)", cwd=tmp_path)
    assert location.startswith(str(packages))
    command = home / "bin/optimum-gaudi"
    results = run(command, *finetune_command(checkpoint, corpus, "out", device="cpu"), cwd=tmp_path)
    assert json.loads(results)["train_loss"] > 0
    clip = corpus / "clip01.wav"
    heard = run(command, "transcribe", clip, "--model", "out", "--device", "cpu", "--dtype", "float32", cwd=tmp_path)
    assert heard.splitlines() == stock_transcripts(tmp_path / "out", read_all([clip]))
    if source == "wheel":
        client = Client(f"http://127.0.0.1:{(port := free_port())}")
        words = [command, "serve", "--model", "out", "--port", str(port), "--device", "cpu", "--dtype", "float32"]
        with subprocess.Popen(words, cwd=tmp_path) as server:
            try:
                until(lambda: client.health() == 200, 120)
                assert [client.transcribe(clip).text] == heard.splitlines()
            finally:
                server.terminate()
        assert server.returncode == 0
        follow_the_archive_guide(home, tmp_path)


def follow_the_archive_guide(home, folder):
    """Its commands for tars, shards and Dask, with the model that was just trained."""
    guide = (ROOT / "docs/guides/archive.md").read_text().partition("## 5.")[2]
    script = "\n".join(re.findall(r"```bash\n(.*?)```", guide, re.S)).replace("facebook/wav2vec2-base-960h", "out")
    (folder / "examples").symlink_to(ROOT / "examples")
    run("bash", "-ec", f"PATH={home}/bin:$PATH\n{script}", cwd=folder)
    merged, by_dask = ((folder / f"runs/{name}.jsonl").read_text().splitlines() for name in ("merged", "dask"))
    assert len(merged) == 20 and [json.loads(x)["text"] for x in merged] == [json.loads(x)["text"] for x in by_dask]
