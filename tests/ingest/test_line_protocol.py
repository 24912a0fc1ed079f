"""The line protocol parser, without a servlet."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from influxdb_client import Point

from rgma.errors import PermanentError
from rgma_servlet.ingest.agents.line_protocol import parse_lines

MAX_KEY_COUNT = 10


def parse_points(body, precision="ns"):
    """Return each point as (measurement, tags, fields, microseconds), and the number of rejected lines."""
    parsed, points = parse_lines(body.encode(errors="surrogateescape"), precision, MAX_KEY_COUNT), []
    for points_of_table in parsed.points:
        for row in range(len(points_of_table.series)):
            tags, fields = (
                {key: values[row].as_py() for key, values in columns if values[row].is_valid}
                for columns in (points_of_table.tags.items(), points_of_table.fields)
            )
            points.append((points_of_table.name, tags, fields, points_of_table.times[row].value))
    return points, sum(rejection.point_count for rejection in parsed.rejections)


@pytest.mark.parametrize(
    ("line", "point"),
    [
        ("m v=1", ("m", {}, {"v": 1.0}, None)),
        (
            "m,b=2,a=1 i=-1i,u=2u,f=1e3,t=T,n=false 1999",
            ("m", {"a": "1", "b": "2"}, {"i": -1, "u": 2, "f": 1000.0, "t": True, "n": False}, 1),
        ),
        (r"a\ b\,c,k\=\ =v\,\= f\ \,\==1", ("a b,c", {"k= ": "v,="}, {"f ,=": 1.0}, None)),
        (
            'm s="a, b=c\n#\\"q\\" \\\\ \\n",e="",i="1i" 0',
            ("m", {}, {"s": 'a, b=c\n#"q" \\ \\n', "e": "", "i": "1i"}, 0),
        ),
        (r'm,path=C:\tmp,q="x v=1', ("m", {"path": r"C:\tmp", "q": '"x'}, {"v": 1.0}, None)),
        ('\ufeff# say="no\r\n\r\n  m,ort=Zürich  s="東  京"   5000 \r\n', ("m", {"ort": "Zürich"}, {"s": "東  京"}, 5)),
        ("m v=9223372036854775807i", ("m", {}, {"v": 2**63 - 1}, None)),
    ],
)
def test_valid_line_is_parsed(line, point):
    (parsed_point,), rejected_count = parse_points(line)
    assert (parsed_point, rejected_count) == (point, 0)
    assert list(map(type, parsed_point[2].values())) == list(map(type, point[2].values()))


@pytest.mark.parametrize(
    "line",
    [
        "m",
        "m,a v=1",
        "m,a= v=1",
        "m,a=1,a=2 v=1",
        ",a=1 v=1",
        "m v",
        "m =1",
        "m v=",
        "m v=1,",
        "m v=yes",
        'm v="a"b',
        "m v=1.5i",
        "m v=9223372036854775808u",
        "m v=1 soon",
        "m v=1 1 1",
        "m v=i",
        'm v="open',
        r"disk,drive=C:\,host=wn1 used=1",
        r"disk,drive=C:\ used=1 1000",
        "m,a=b=c v=1",
        'm s="a, b",v',
        "m " + ",".join(f"f{index}=1" for index in range(MAX_KEY_COUNT + 1)),
        "m," + ",".join(f"t{index}=1" for index in range(MAX_KEY_COUNT + 1)) + " v=1",
    ],
)
def test_invalid_line_does_not_affect_other_lines(line):
    assert parse_points(f"m v=1 1000\n{line}\nn w=2i 2000") == ([("m", {}, {"v": 1.0}, 1), ("n", {}, {"w": 2}, 2)], 1)
    (rejection,) = parse_lines(line.encode(), "ns", MAX_KEY_COUNT).rejections
    assert rejection.error.reason.startswith(f"unable to parse {line!r}")


def test_invalid_lines_are_counted_by_measurement():
    rejections = parse_lines(b"cpu,host=a v\ndisk\\ io v\ncpu v\nmem v=1", "ns", MAX_KEY_COUNT).rejections
    assert [(rejection.name, rejection.point_count) for rejection in rejections] == [("cpu", 2), ("disk io", 1)]
    body = "\n".join(f"measurement{index}" for index in range(1000))
    rejections = parse_lines(body.encode(), "ns", MAX_KEY_COUNT).rejections
    assert (len(rejections), sum(rejection.point_count for rejection in rejections)) == (100, 1000)


@pytest.mark.parametrize(("valid_line", "invalid_line"), [("m v=+1", "m v=x"), (f"m v={1:020}i", "m v=xi")])
def test_invalid_number_does_not_change_how_others_are_parsed(valid_line, invalid_line):
    assert parse_points(f"{valid_line}\n{invalid_line}") == ([("m", {}, {"v": 1}, None)], 1)


def test_precision_scales_timestamps():
    times = {name: parse_points("m v=1 7200", name)[0][0][3] for name in ("n", "u", "ms", "s", "h")}
    assert times == {"n": 7, "u": 7200, "ms": 7_200_000, "s": 7_200_000_000, "h": 7200 * 3_600_000_000}
    assert parse_points(f"m v=1 {2**62}", "h") == ([], 1)


def test_auto_precision_infers_the_unit_of_each_timestamp():
    body = "\n".join(f"m v=1 {1_774_967_400 * 1000**exponent}" for exponent in range(4))
    points, _ = parse_points(f"{body}\nm v=1\nm v=1 -7\nm v=1 {-(2**63)}", "auto")
    assert [point[3] for point in points] == [1_774_967_400_000_000] * 4 + [None, -7_000_000, -(2**63 // 1000)]


NAMES = st.text('ab ,="é#', min_size=1, max_size=4)
VALUES = (
    st.integers(-(2**63), 2**63 - 1)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.booleans()
    | st.text('a ,="\\\né')
)
POINTS = st.tuples(
    st.sampled_from(["m", "a b", "c,d"]),
    st.dictionaries(NAMES, NAMES, max_size=2),
    st.dictionaries(NAMES, VALUES, min_size=1, max_size=3),
    st.integers(0, 2**50),
)


@settings(max_examples=150)
@given(st.lists(POINTS, max_size=5))
def test_influxdb_client_output_round_trips(points):
    def format_line(name, tags, fields, time):
        return Point.from_dict({"measurement": name, "tags": tags, "fields": fields, "time": time}).to_line_protocol()

    parsed_points, rejected_count = parse_points("\n".join(format_line(*point) for point in points), "us")
    assert sorted(parsed_points, key=lambda point: point[0]) == sorted(points, key=lambda point: point[0])
    assert rejected_count == 0


@settings(max_examples=400)
@given(
    st.lists(st.sampled_from([*'m=, "\\\n1itu#-.e\0é\udcff\udcfe', "m v=", ' s="', " 1\n"]), max_size=14).map("".join)
)
def test_arbitrary_text_is_parsed_or_rejected(body):
    with suppress(PermanentError):
        points, rejected_count = parse_points(body)
        assert len(points) + rejected_count <= body.count("\n") + 1
