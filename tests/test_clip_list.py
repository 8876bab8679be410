"""Clip lists, as people and spreadsheets save them."""

import csv
import random

import pytest

from vpeg_dist import VpegError
from vpeg_dist.data.importers.clip_list import read_clip_list


@pytest.fixture
def list_path(tmp_path):
    for name in ("a.mp4", "b.mp4"):
        (tmp_path / name).touch()
    return tmp_path / "list.csv"


@pytest.mark.parametrize(
    "text",
    [
        "path,class,label\na.mp4,wave,0\nb.mp4,007,1\n",
        "label,filename,class,path\n0,x,wave,a.mp4\n1,y,007,b.mp4\n",
        "\ufeffsep=;\r\nMy clips;\r\n\r\n File Name ;LABEL;\r\na.mp4;wave;\r\n;;\r\nb.mp4;007",
        "path\tclass\ra.mp4\twave\rb.mp4\t007\r",
        'path,class,notes\n"a.mp4" , "wave" ,\nb.mp4,007,"two, short\nlines"\n',
        'path,class\na.mp4,wave\u200b\n\ufeffpath,class\nb.mp4,="007"\n',
        "path,class,subset,split\na.mp4,wave,test,\nb.mp4,007,train\n",
    ],
)
def test_saved_forms_give_the_same_clips(list_path, text):
    list_path.write_bytes(text.encode())
    clips = read_clip_list(list_path)
    assert [(clip.name, clip.label) for clip in clips] == [("a.mp4", "wave"), ("b.mp4", "007")]
    assert {clip.split_name + clip.group for clip in clips} == {""}


@pytest.mark.parametrize(
    ("text", "message_pattern"),
    [
        ('path,class\na.mp4,"big wave\nb.mp4,jump\n', "line 2: a quote is not closed"),
        ('path,class\na.mp4,"big\nwave"\n', "line 2: a quote is not closed"),
        ('path,class,notes\na.mp4,wave,"dark\nb.mp4,jump\n', "line 2: a quote is not closed"),
        ('path,class,notes\na.mp4,wave,"\nb.mp4,jump,"\n', "line 2: a quote is not closed"),
        ("path,class\na.mp4,big, slow\n", "line 2: the row has 3 cells"),
        ("path,class,Class\na.mp4,wave,0\n", "'class' and 'Class'"),
        ("a.mp4,wave\npath,class\nb.mp4,jump\n", "line 1: a.mp4 is listed above the header"),
        ("path,class,subset\na.mp4,wave,test\n", "'subset'.*Rename it to split"),
        ("path,class,Group ID\na.mp4,wave,7\n", "'Group ID'.*Rename it to group"),
        ("path,class\na.mp4,wave\nb.mp4,Wave.\n", "line 3.*'Wave.'.*'wave' on line 2"),
        ("path,class,group\na.mp4,A,anna\nb.mp4,a,Anna\n", "the group 'Anna' is nearly"),
        ("path,class\na.mp4,#N/A\n", "line 2.*spreadsheet error"),
        ("path,class\n~$a.mp4,wave\n", "line 2.*does not exist"),
        ("path,class\na.mp4,wave\n\n./a.mp4,jump\n", "line 4.*already listed on line 2"),
        ("path,action\na.mp4,wave\n", "missing the column class"),
        ("path,class\na.mp4,café\n", "not a UTF-8"),
    ],
)
def test_ambiguous_list_is_rejected_with_its_cause(list_path, text, message_pattern):
    list_path.write_bytes(text.encode("cp1252"))
    with pytest.raises(VpegError, match=message_pattern):
        read_clip_list(list_path)


def test_cells_round_trip_through_any_csv_dialect(list_path):
    rng = random.Random(0)
    for _ in range(60):
        label = "x" + "".join(rng.choices(",;\t|\"'é# ", k=6)) + "x"
        cells = {"path": "a.mp4", "class": label, "split": "test", "group": label[::-1]}
        with list_path.open("w", encoding=rng.choice(["utf-8", "utf-8-sig"]), newline="") as file:
            writer = csv.DictWriter(
                f=file,
                fieldnames=rng.sample(list(cells), 4),
                delimiter=rng.choice(",;\t"),
                quoting=rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
            )
            writer.writeheader()
            writer.writerow(cells)
        [clip] = read_clip_list(list_path)
        assert [clip.name, clip.label, clip.split_name, clip.group] == list(cells.values())
