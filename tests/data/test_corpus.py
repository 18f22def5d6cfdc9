import pytest

from optimum_gaudi.data.corpus import Corpus, gather_inputs
from optimum_gaudi.data.readers import Columns
from optimum_gaudi.errors import UsageError


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def rows(root, columns=None):
    utterances = Corpus.open(root, columns or Columns()).utterances
    return [(u.id, u.audio.relative_to(root).as_posix(), u.text, u.split) for u in utterances]


def test_librispeech_from_any_level(tmp_path):
    chapter = "LibriSpeech/dev-clean/7/8"
    write(tmp_path, {f"{chapter}/7-8.trans.txt": "7-8-0 IT'S ME\n\n7-8-1 NO\n", f"{chapter}/7-8-1.mp3": ""})
    assert rows(tmp_path) == [
        ("7-8-0", f"{chapter}/7-8-0.flac", "IT'S ME", "dev-clean"),
        ("7-8-1", f"{chapter}/7-8-1.mp3", "NO", "dev-clean"),
    ]
    assert rows(tmp_path / chapter)[0] == ("7-8-0", "7-8-0.flac", "IT'S ME", "dev-clean")


def test_a_manifest_keeps_its_text_as_written(tmp_path):
    write(tmp_path, {"metadata.csv": '\ufefffile_name,sentence,id\r\na/x.wav,"nan, ""ok""",u1\r\n\r\ny.wav,,\r\n'})
    assert rows(tmp_path) == [("u1", "a/x.wav", 'nan, "ok"', None), ("y", "y.wav", "", None)]


@pytest.mark.parametrize(
    "files",
    [
        {"metadata.csv": "file_name,text,split\ntrain/a.wav,x,train\ntest/b.wav,y,test\n"},
        {"metadata.csv": "file_name,text\ntrain/a.wav,x\ntest/b.wav,y\n"},
        {"train/metadata.csv": "file_name,text\na.wav,x\n", "test/metadata.csv": "file_name,text\nb.wav,y\n"},
    ],
)
def test_splits_are_a_column_or_folders(tmp_path, files):
    assert sorted(rows(write(tmp_path, files))) == [
        ("a", "train/a.wav", "x", "train"),
        ("b", "test/b.wav", "y", "test"),
    ]
    corpus = Corpus.open(tmp_path, Columns())
    assert [len(corpus.select(expression)) for expression in ("test", "train+test", None)] == [1, 2, 2]
    with pytest.raises(UsageError, match=r"no split 'dev'\. Choose among test, train"):
        corpus.select("train+dev")


def test_columns_can_be_named(tmp_path):
    write(tmp_path, {"metadata.csv": "wav,text,clean\na.wav,raw,tidy\n"})
    assert rows(tmp_path, Columns("wav", "clean")) == [("a", "a.wav", "tidy", None)]


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ("file_name,text\na.wav,one, two\n", "line 2, has 3 fields"),
        ('file_name,text\na.wav,"open\nb.wav,next\n', "not valid CSV"),
        ("file_name,text\na.wav,caf\xe9\n".encode("latin-1"), "not UTF-8"),
        ("file_name,words\na.wav,x\n", "its columns are file_name, words"),
        ("", "is empty"),
    ],
)
def test_a_manifest_that_cannot_be_read_for_certain_is_refused(tmp_path, manifest, message):
    with pytest.raises(UsageError, match=message):
        rows(write(tmp_path, {"metadata.csv": manifest}))


def test_inputs_keep_their_order_and_need_no_text(tmp_path):
    files = {"z.wav": "", "f/b.FLAC": "", "f/._b.wav": "", "f/notes.txt": "", "f/d/a.mp3": ""}
    write(tmp_path, files | {"c/metadata.csv": "file_name\nq.wav\n"})
    found = gather_inputs([str(tmp_path / name) for name in ("z.wav", "c", "f")], None, Columns(with_text=False))
    assert [utterance.id for utterance in found] == ["z", "q", "b", "a"]
