"""Parquet through pylibcudf, against the same files through pyarrow."""

import decimal
from dataclasses import replace

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpu_shuffle as gs
from gpu_shuffle.backends.cuda.backend import CudaBackend
from gpu_shuffle.common.arrow_types import plain
from gpu_shuffle.rows import from_arrow, to_arrow
from gpu_shuffle.sources.parquet import device_decoding
from tests.sources.parquet.files import patch_footer, put
from tests.support import data

plc = pytest.importorskip("pylibcudf", reason="needs RAPIDS; `make test-rapids` runs it")

NUMBERS = [1, None, 0, 100, 7, None, 3]
LISTS = [[1, None], None, [], [2, 3, 4], [], None, [5]]
PAIRS = [[1, 2], None, [3, None], [5, 6], None, [7, 8], [9, 0]]
WORDS = ["a", None, "", "déjà", "x" * 70, None, "a"]
CENTS = [None if number is None else decimal.Decimal(3 - number) / 100 for number in NUMBERS]
ON_DEVICE = {
    **{name: pa.array(NUMBERS, name) for name in ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8")},
    **{f"timestamp_{unit}": pa.array(NUMBERS, pa.timestamp(unit, "Europe/Paris")) for unit in ("s", "ms", "us", "ns")},
    **{f"duration_{unit}": pa.array(NUMBERS, pa.duration(unit)) for unit in ("s", "ns")},
    "bool": pa.array(NUMBERS).cast(pa.bool_()),
    "date": pa.array(NUMBERS, pa.date32()),
    "largest": pa.array([2**64 - 1] * 7, pa.uint64()),
    "string": pa.array(WORDS),
    "binary": pa.array([b"\xff\0"] * 6 + [None], pa.large_binary()),
    "dictionary": pa.array(WORDS).dictionary_encode(),
    "no_text": pa.array([None] * 7, pa.string()),
    "list": pa.array(LISTS),
    "no_items": pa.array([[]] * 7, pa.list_(pa.string())),
    "words": pa.array([WORDS[:i] for i in range(7)], pa.large_list(pa.string())),
    "nested": pa.array([LISTS[:i] for i in range(7)]),
    "pairs": pa.array(PAIRS, pa.list_(pa.float32(), 2)),
    "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(28, dtype=np.int16).reshape(7, 2, 2)),
    **{f"decimal_{digits}": pa.array(CENTS, pa.decimal128(digits, 2)) for digits in (9, 18, 38)},
    "decimals": pa.array([CENTS[:i] for i in range(7)], pa.list_(pa.decimal128(9, 2))),
    "a.b": pa.array(NUMBERS),
}
ON_HOST = {
    "half": pa.array(np.arange(7, dtype=np.float16)),
    "halves": pa.FixedSizeListArray.from_arrays(np.arange(14, dtype=np.float16), 2),
    "wide decimal": pa.array([decimal.Decimal(i) for i in range(7)], pa.decimal256(50, 2)),
    "time": pa.array(range(7), pa.time32("ms")),
    "struct": pa.array([{"x": i} for i in range(7)]),
}


def decoded(files, types):
    backend = CudaBackend(0)
    with backend.background():
        vectors = backend.decoder.decode(files, types)
        return {name: to_arrow(vector.map(backend.download), types[name]) for name, vector in vectors.items()}


@pytest.mark.parametrize("codec", ["none", "snappy", "zstd", "gzip", "brotli"])
def test_every_accepted_type_in_unsorted_and_empty_row_groups(tmp_path, gpu, codec):
    table, path = pa.table(ON_DEVICE), str(tmp_path / "all.parquet")
    with pq.ParquetWriter(path, table.schema, compression=codec) as writer:
        for piece in (table[:3], table[:0], table[3:]):
            writer.write_table(piece)
    stored, decoder = pq.ParquetFile(path), CudaBackend(0).decoder
    codecs = frozenset([stored.metadata.row_group(0).column(0).compression])
    assert [field.name for field in stored.schema_arrow if not decoder.accepts(field.type, codecs)] == []
    types = {field.name: plain(field.type) for field in list(stored.schema_arrow)[::-1]}
    expected = stored.read().take([3, 4, 5, 6, 0, 1, 2, 0, 1, 2])
    for name, found in decoded([(path, [2, 1, 0]), (path, [0])], types).items():
        found.validate(full=True)
        assert found == expected[name].combine_chunks().cast(types[name]), name


def test_what_libcudf_decodes_differently_is_left_to_pyarrow(gpu):
    accepts = CudaBackend(0).decoder.accepts
    assert [name for name, array in ON_HOST.items() if accepts(array.type, frozenset(["SNAPPY"]))] == []
    assert not any(accepts(pa.int64(), frozenset([codec])) for codec in ("LZ4", "LZO"))


def test_a_sliced_column_is_read_from_its_offset(gpu):
    from gpu_shuffle.backends.cuda import frames, libcudf

    backend = CudaBackend(0)
    for name in ("i4", "string", "list", "nested"):
        array = ON_DEVICE[name].cast(plain(ON_DEVICE[name].type))
        with backend.background():
            whole = frames._column(from_arrow(array).map(backend.upload), array.type)
            parts = whole.data(), whole.null_mask(), array[3:].null_count
            sliced = plc.Column(whole.type(), 4, *parts, 3, whole.children())
            vector = libcudf.vector_of(sliced, array.type, 0, 4).map(backend.download)
        assert to_arrow(vector, array.type) == array[3:]


def same_as_the_cpu(source, gpu, **options):
    found = []
    for device in ("cpu", gpu):
        with gs.Loader(source, 16, device=device, **options) as loader:
            found.append(data.exact(list(loader)))
            explanation = loader.explain()
    assert found[0] == found[1]
    return explanation


def test_the_device_and_pyarrow_share_the_columns_of_filtered_files(tmp_path, gpu, engine):
    table = data.mixed_table(200).append_column("half", pa.array(np.arange(200, dtype=np.float16)))
    source = gs.Parquet(data.write(tmp_path, table, files=3, row_group_size=30), filters=[("small", ">", 0)])
    explanation = same_as_the_cpu(source, gpu, columns=["key", "word", "vector", "half"], engine=engine)
    assert "pyarrow decodes half on the host, to be copied up once. cuDF decodes the rest" in explanation


def test_files_of_different_schemas_are_never_read_together(tmp_path, gpu):
    table = pa.table({"key": np.arange(40), "x": pa.array([[1]] * 40)})
    pq.write_table(table, tmp_path / "0.parquet")
    pq.write_table(table.select(["x", "key"]), tmp_path / "1.parquet")
    pq.write_table(table, tmp_path / "2.parquet", use_compliant_nested_type=False)
    pq.write_table(table.set_column(0, "key", table["key"].cast(pa.int32())), tmp_path / "3.parquet")
    pq.write_table(table, tmp_path / "4.parquet", compression="lz4")
    same_as_the_cpu(tmp_path, gpu)


@pytest.mark.parametrize("difference", ["field ids", "root", "converted types"])
def test_nor_are_files_that_differ_only_in_what_pyarrow_passes_over(tmp_path, gpu, difference):
    table = pa.table({"key": np.arange(40)})
    paths = [put(tmp_path / f"{number}.parquet", table) for number in range(2)]
    if difference == "field ids":
        put(paths[1], table.cast(pa.schema([pa.field("key", pa.int64(), metadata={"PARQUET:field_id": "7"})])))
    elif difference == "root":
        patch_footer(paths[1], b"\x06schema", b"\x06others")
    else:
        pytest.importorskip("duckdb").sql("SELECT range AS key FROM range(40)").write_parquet(str(paths[1]))
    same_as_the_cpu(tmp_path, gpu)


@pytest.mark.parametrize("type", [pa.binary(16), pa.uuid()], ids=str)
def test_fixed_size_binary_is_left_to_pyarrow(tmp_path, gpu, type):
    ids = pa.array([bytes([key] * 16) for key in range(20)], pa.binary(16)).cast(type)
    source, columns = data.write(tmp_path, {"id": ids}), {"id": "id", "code": gs.Category("id", buckets=9)}
    assert "pyarrow decodes id on the host" in same_as_the_cpu(source, gpu, columns=columns)


def test_a_remote_files_page_indexes_are_fetched_for_libcudf(tmp_path, gpu):
    table, url = {"key": np.arange(4000), "word": ["word"] * 4000}, f"memory://{tmp_path.name}/a.parquet"
    path = put(tmp_path / "a.parquet", table, write_page_index=True, data_page_size=1, write_batch_size=8)
    fsspec.filesystem("memory").pipe(url, path.read_bytes())
    try:
        assert "cuDF decodes every column" in same_as_the_cpu(url, gpu, columns=["key"])
    finally:
        fsspec.filesystem("memory").rm(url)


def test_struct_fields_are_decoded_on_the_device(tmp_path, gpu):
    inner = pa.struct([pa.field("must", pa.int32(), nullable=False), ("word", pa.string())])
    rows = [None, {"in": None, "list": [1]}, {"in": {"must": 5, "word": "w"}, "list": None}] * 9
    table = {"s": pa.array(rows, pa.struct({"in": inner, "list": pa.list_(pa.int8())}))}
    columns = {"must": gs.Column("s.in.must", fill=-1), "word": "s.in.word", "list": gs.Ragged("s.list")}
    assert "cuDF decodes every column" in same_as_the_cpu(data.write(tmp_path, table), gpu, columns=columns)


def test_a_file_in_which_a_column_has_a_fields_name_is_left_to_pyarrow(tmp_path, gpu):
    source = data.write(tmp_path, {"key": [1], "t": [{"u": 1}], "t.u": [2]})
    assert "pyarrow decodes key, t.u on the host" in same_as_the_cpu(source, gpu, columns=["key", "t.u"])


@pytest.mark.parametrize("dtype", [None, "float32", "int64", "uint64"])
@pytest.mark.parametrize("largest", [700, 2**53 + 1, 2**63 - 1, 10**25], ids=["small", "past floats", "int64", "huge"])
def test_decimals_are_converted_as_on_the_host(tmp_path, gpu, dtype, largest):
    values = pa.array([decimal.Decimal(largest), None, decimal.Decimal(3)], pa.decimal128(30, 1))
    source = data.write(tmp_path, {"x": values, "list": pa.ListArray.from_arrays([0, 0, 2, 3], values)})
    columns = {"x": gs.Column("x", dtype=dtype, fill=0), "list": gs.Ragged("list", dtype=dtype, fill=0)}
    if largest > 2**64 and dtype in ("int64", "uint64"):
        with pytest.raises(ValueError, match="has a decimal that"):
            list(gs.Loader(source, 3, columns=columns, device=gpu))
    else:
        assert "cuDF decodes every column" in same_as_the_cpu(source, gpu, columns=columns)


@pytest.mark.parametrize(("value", "dtype"), [("0.5", "int64"), ("-1", "uint64")])
def test_a_decimal_that_would_change_is_refused(tmp_path, gpu, value, dtype):
    source = data.write(tmp_path, {"x": pa.array([decimal.Decimal(value)], pa.decimal128(5, 1))})
    with pytest.raises(ValueError, match=f"has a decimal that {dtype} cannot hold"):
        list(gs.Loader(source, 1, columns={"x": gs.Column("x", dtype=dtype)}, device=gpu))


@pytest.mark.parametrize(("limit", "value", "decodes"), [(None, 0, 1), ("_MAX_FILES", 2, 3), ("_MAX_ITEMS", 250, 3)])
def test_no_row_crosses_the_bus_and_calls_are_as_few_as_limits_allow(
    tmp_path, machine, monkeypatch, limit, value, decodes
):
    if limit:
        monkeypatch.setattr(device_decoding, limit, value)
    source = data.write(tmp_path, {"x": np.random.default_rng(0).random(600)}, files=6)
    assert "cuDF decodes every column on the GPU" in same_as_the_cpu(source, "cuda", engine=gs.Resident())
    assert machine.counts["decodes"] == decodes
    assert max(machine.counts["bytes_to_device"], machine.counts["bytes_to_host"]) < 1000


def test_a_row_group_too_large_for_one_call_is_left_to_pyarrow(tmp_path, machine, monkeypatch):
    monkeypatch.setattr(device_decoding, "_MAX_ITEMS", 50)
    same_as_the_cpu(data.keys(tmp_path, 100), "cuda")
    assert machine.counts["decodes"] == 0


def test_calls_shrink_with_free_memory(machine):
    backend, sizes = CudaBackend(0), []
    for machine.memory in (1 << 40, backend.decode_threads << 30, 1 << 20):
        sizes.append(round(backend.decoder.call_bytes() / 2**20))
    assert sizes == [1024, 128, 16]


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda vector: replace(vector, values=vector.values + 1), RuntimeError, "decode column 'key' .* differently"),
        (lambda vector: replace(vector, valid=vector.values > 0), RuntimeError, "differently"),
        (lambda vector: replace(vector, size=3), OSError, "did not give the 20 rows"),
    ],
)
def test_a_decoder_that_disagrees_is_an_error(tmp_path, machine, monkeypatch, spoil, error, message):
    from gpu_shuffle.backends.cuda import decoder

    real = decoder._selected
    monkeypatch.setattr(decoder, "_selected", lambda *arguments: spoil(real(*arguments)))
    with gs.Loader(data.keys(tmp_path, 20), 8, device="cuda") as loader, pytest.raises(error, match=message):
        next(iter(loader))


def test_an_unexpected_type_and_a_damaged_page_name_the_file_and_the_remedy(tmp_path, gpu):
    path = data.keys(tmp_path, 1000) / "part-0.parquet"
    with pytest.raises(RuntimeError, match=r"decodes int32 as INT64 in .*part-0.parquet. Set GPU_SHUFFLE_DECODER"):
        decoded([(str(path), [0])], {"key": pa.int32()})
    with path.open("r+b") as file:
        file.write(b"PAR1" + b"\xff" * 200)
    with pytest.raises(OSError, match=r"could not decode .*part-0.parquet.*GPU_SHUFFLE_DECODER"):
        decoded([(str(path), [0])], {"key": pa.int64()})


def test_running_out_of_memory_while_decoding(tmp_path, machine):
    path = data.keys(tmp_path, 10_000) / "part-0.parquet"
    machine.memory = 1000
    with pytest.raises(MemoryError, match=r"room for cuDF to decode .*part-0.parquet.*Buckets\(memory_limit="):
        decoded([(str(path), [0])], {"key": pa.int64()})
