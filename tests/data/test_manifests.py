"""Manifests as people save them."""

import csv
import io
import json
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from optimum_gaudi.errors import UsageError

from .test_corpus import clips, write

words = st.sampled_from(["nan", "NULL", "café", "Über", "a,b", "c;d", 'say "x"', '"', "it's", "=1", "007", "\\", "|"])
texts = st.lists(words, max_size=4).map(" ".join)


@given(
    rows=st.lists(st.tuples(texts, st.integers(1, 99_999)), min_size=1, max_size=5),
    kind=st.sampled_from([",", ";", "\t", "jsonl"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    header=st.sampled_from([("file_name", "text", "duration"), (" File Name", "TEXT ", "Duration")]),
    order=st.permutations(range(3)),
    quirks=st.sets(st.sampled_from(["title", "empty rows", "decimal comma", "backslash", "decomposed", "quote all"])),
)
def test_however_it_was_saved_it_reads_the_same(tmp_path_factory, rows, kind, encoding, newline, header, order, quirks):
    table = [
        ["é\\" * ("backslash" in quirks) + "é/" * ("backslash" not in quirks) + f"{index}.wav", text, str(time / 100)]
        for index, (text, time) in enumerate(rows)
    ]
    for row in table if "decimal comma" in quirks else ():
        row[2] = row[2].replace(".", ",")
    gap, file = "\n" * ("empty rows" in quirks), io.StringIO()
    if kind == "jsonl":
        file.writelines(
            json.dumps({header[i]: row[i] for i in order}, ensure_ascii=False) + "\n" + gap for row in table
        )
    else:
        file.write(f"My corpus, second text{kind}{kind}\n\n" * ("title" in quirks))
        ending = "\n" + (gap and f"{kind}{kind}\n\n")
        writer = csv.writer(file, delimiter=kind, lineterminator=ending, quoting=int("quote all" in quirks))
        writer.writerows([row[i] for i in order] for row in [header, *table])
    content = file.getvalue().replace("\n", newline)
    if "decomposed" in quirks and encoding != "cp1252":
        content = unicodedata.normalize("NFD", content)
    root = write(
        tmp_path_factory.mktemp("saved"),
        {f"metadata.{'jsonl' if kind == 'jsonl' else 'csv'}": content.encode(encoding)},
    )
    expected = [(f"{root}/é/{index}.wav", text, time / 100) for index, (text, time) in enumerate(rows)]
    found = clips(root, encoding=encoding if encoding == "cp1252" else None)
    assert [(clip.audio, clip.text, clip.stated_duration) for clip in found] == expected


@given(
    name=st.sampled_from(["metadata.csv", "metadata.jsonl", "train.tsv", "wav.scp", "1-2.trans.txt"]),
    start=st.sampled_from(
        [b"", b"file_name,text,offset\n", b"path\ttext\n", b'{"audio": "a", "text": ', b"/x\na\t1\n"]
    ),
    pieces=st.lists(
        st.sampled_from([*(bytes([b]) for b in b'",\t\n\r\0{}[]| -1a\xff\xe9'), b"a.wav", b"null", b"1e999"])
    ),
)
def test_any_bytes_give_clips_or_one_line(tmp_path_factory, name, start, pieces):
    root = write(tmp_path_factory.mktemp("noise"), {name: start + b"".join(pieces)})
    try:
        assert all(isinstance(clip.text, str) and clip.audio for clip in clips(root))
    except UsageError as error:
        assert "\n" not in str(error) and str(root) in str(error)


def test_a_file_whose_name_is_decomposed_on_disk_is_found(tmp_path):
    name = unicodedata.normalize("NFD", "é.wav")
    (clip,) = clips(write(tmp_path, {name: "", "metadata.csv": "file_name,text\né.wav,x\n"}))
    with open(clip.audio) as file:
        assert file.read() == ""


def test_a_quoted_line_break_stays_in_its_cell(tmp_path):
    write(tmp_path, {"metadata.csv": 'file_name,text,id\na.wav,"one,\ntwo",u1\nb.wav,,\n'})
    assert [(clip.id, clip.text) for clip in clips(tmp_path)] == [("u1", "one,\ntwo"), ("b", "")]


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ("file_name,text\na.wav,one, two\n", "line 2, has 3 fields"),
        ('file_name,text\na.wav,"open\nb.wav,next\n', "line 2, is not valid CSV"),
        ('file_name,text\nz.wav,z\na.wav,"open\nb.wav,shut"\n', "line 3, .*takes in the next rows"),
        ("Title\n\nfile_name,text\na.wav\n", "line 4, has no text"),
        ('path\ttext\toffset\na.wav\t"one\ntwo"\t5\n', "line 2, ends inside a quoted value"),
        ("file_name,text\n,x\n", "line 2, has no filename"),
        ("file_name,text\na.wav,Děkuji přijdu večer\n".encode("cp1250"), "If line 2 reads .*, add --encoding"),
        ("file_name,text\na.wav,café\n".encode() + b"b.wav,caf\xe9\n", "line 2, is in UTF-8, and other text"),
        ('file_name,text,offset\na.wav,x,"1,234"\n', "line 2, has the time '1,234'"),
        ("file_name;text;duration\na.wav;x;1.234,5\n", "line 2, has the duration '1.234,5'"),
        ("file_name,text,Text\na.wav,x,y\n", "two columns called text"),
        ("file_name,words\na.wav,x\n", "its columns are filename, words"),
        ('{"audio": "a.wav", "text": "x"}\n{"audio": \n', "line 2, is not valid JSON"),
        pytest.param("file_name,text\na.wav," + "x" * 4_000_000, "line 2, has 4,000,000 characters", id="long"),
        ("", "is empty"),
    ],
)
def test_what_cannot_be_read_for_certain_is_refused_with_its_line(tmp_path, manifest, message):
    with pytest.raises(UsageError, match=message) as error:
        clips(write(tmp_path, {"metadata.csv": manifest}))
    assert str(tmp_path) in str(error.value)


@pytest.mark.parametrize(
    ("encoding", "text"), [("cp1250", "příliš žluťoučký kůň"), ("cp1251", "привет, мир"), ("gbk", "今天天气很好")]
)
@pytest.mark.parametrize(
    "files",
    [
        {"metadata.csv": 'file_name,text\na.wav,"{}"\n'},
        {"train.jsonl": '{{"audio_filepath": "a.wav", "text": "{}"}}\n'},
        {"wav.scp": "a a.wav\n", "text": "a {}\n"},
        {"train.tsv": ".\na.wav\t100\n", "train.wrd": "{}\n"},
        {"1-2.trans.txt": "1-2-3 {}\n"},
        {"a.wav": "", "a.txt": "{}"},
    ],
    ids=lambda files: next(iter(files)),
)
def test_any_code_page_is_read_once_it_is_named(tmp_path, files, encoding, text):
    write(tmp_path, {name: content.format(text).encode(encoding) for name, content in files.items()})
    assert [clip.text for clip in clips(tmp_path, encoding=encoding)] == [text]


SENTENCES = {
    ("cp1250", "iso8859_2", "cp852"): ["Děkuji přijdu večer", "Zítra bude pršet", "Dziękuję, przyjdę", "Dobrý den"],
    ("cp1252", "mac_roman", "cp850"): ["Où est passé l'élève", "Die Straße ist gesperrt", "Mañana", "Perché non è qui"],
    ("cp1254",): ["Teşekkürler, akşam geleceğim", "Günaydın, nasılsınız", "Yarın yağmur yağacak"],  # noqa: RUF001
    ("cp1257",): ["Ačiū, ateisiu vakare", "Rytoj lis visą dieną", "Mans brālis strādā slimnīcā"],
    ("cp1251", "koi8_r", "mac_cyrillic"): ["Спасибо, приду вечером", "Завтра весь день будет дождь", "Я дома"],
    ("cp1253", "iso8859_7"): ["Άνοιξε το βιβλίο", "Αύριο θα βρέχει"],
    ("gbk",): ["今天天气很好", "我们去公园散步吧", "这张票多少钱"],
    ("cp932", "euc_jp"): ["ありがとう、夜に行きます", "明日は雨です", "本は机の上です"],
}


@pytest.mark.parametrize(("encoding", "sentences"), [(name, rows) for key, rows in SENTENCES.items() for name in key])
def test_a_code_page_gives_its_own_letters_or_a_refusal_that_names_the_flag(tmp_path, encoding, sentences):
    plain = ["just words"] * 12_000  # More than chardet looks at by default.
    for rows in ([sentences[0]], [sentences[-1]], sentences, 50 * sentences, plain + sentences):
        content = "file_name;text\n" + "".join(f"{index}.wav;{text}\n" for index, text in enumerate(rows))
        write(tmp_path, {"metadata.csv": content.encode(encoding)})
        try:
            assert [clip.text for clip in clips(tmp_path)] == rows
        except UsageError as error:
            assert "--encoding" in str(error)
            assert [clip.text for clip in clips(tmp_path, encoding=encoding)] == rows


def test_a_code_page_that_no_other_resembles_needs_no_flag(tmp_path):
    rows = SENTENCES["cp932", "euc_jp"]
    content = "file_name,text\n" + "".join(f"{index}.wav,{text}\n" for index, text in enumerate(rows))
    assert [clip.text for clip in clips(write(tmp_path, {"metadata.csv": content.encode("cp932")}))] == rows


def test_the_refusal_shows_a_line_and_the_flag_that_reads_it_so(tmp_path):
    french = "Où est passé l'élève ? À côté de la fenêtre."
    write(tmp_path, {"metadata.csv": f"file_name,text\na.wav,{french}\n".encode("cp1252")})
    with pytest.raises(UsageError, match=r"If line 2 reads .a\.wav,Où est.*add --encoding Windows-1252\."):
        clips(tmp_path)
    assert clips(tmp_path, encoding="Windows-1252")[0].text == french
    for wrong in ("utf-8", "klingon", "base64"):
        with pytest.raises(UsageError, match="--encoding"):
            clips(tmp_path, encoding=wrong)


def test_a_named_code_page_does_not_garble_a_file_in_unicode(tmp_path):
    files = {"a.wav": "", "a.txt": "café".encode("cp1252"), "b.wav": ""}
    for marked in ("utf-8-sig", "utf-16"):
        write(tmp_path, files | {"b.txt": "thé vert".encode(marked)})
        assert [clip.text for clip in clips(tmp_path, encoding="cp1252")] == ["café", "thé vert"]
    with pytest.raises(UsageError, match=r"b\.txt, line 1, is in UTF-8, and other text is in cp1252"):
        clips(write(tmp_path, {"b.txt": "thé vert".encode()}), encoding="cp1252")
    # In GBK these two characters are valid UTF-8 by chance.
    write(tmp_path, {"a.txt": "谢谢".encode("gbk"), "b.txt": "你好".encode("gbk")})
    assert [clip.text for clip in clips(tmp_path, encoding="gbk")] == ["谢谢", "你好"]
