"""The real pylibcudf and cuDF over the simulation's memory. Only the device's own work is replaced.

Reader options are built for real, and libcudf's footer parser says which type each column decodes to.
pyarrow supplies the values.
"""

import decimal
import inspect
import struct
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import cudf
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pylibcudf as plc
import rmm

from gpu_shuffle.backends.cuda import decoder
from tests.simulation import arrays
from tests.simulation.machine import Allocation, machine

_INT8 = plc.DataType(plc.TypeId.INT8)
_read_signature = inspect.signature(plc.io.parquet.read_parquet)


class _Overlay:
    """A real module or class, with some names replaced."""

    def __init__(self, real, **replaced):
        vars(self).update(replaced, _real=real)

    def __getattr__(self, name):
        return getattr(self._real, name)


class _Recorded:
    """A real builder or options object, whose settings cannot be read back from it."""

    def __init__(self, real, settings):
        self.real, self.settings = real, settings

    def __getattr__(self, name):
        def call(*arguments):
            result = getattr(self.real, name)(*arguments)
            self.settings[name] = arguments[0] if arguments else None
            return None if result is None else _Recorded(result, self.settings)

        return call


def _source_info(paths):
    return _Recorded(plc.io.SourceInfo(paths), {"paths": paths})


def _builder(source):
    return _Recorded(plc.io.parquet.ParquetReaderOptions.builder(source.real), source.settings)


def read_parquet(options, **keywords):
    _read_signature.bind(options.real, **keywords)
    assert isinstance(options.real, plc.io.parquet.ParquetReaderOptions)
    assert type(keywords["mr"]) is rmm.mr.CudaMemoryResource
    settings, queue = options.settings, machine.queue(keywords["stream"].__cuda_stream__()[1])
    footers = [_footer(path) for path in settings["paths"]]  # SourceInfo does not keep them alive.
    schema = plc.io.parquet_metadata.read_parquet_metadata(plc.io.SourceInfo(footers)).schema()
    stored = {column.name(): column for column in schema.root().children()}
    wanted = settings["set_column_names"]
    # Not in the order asked for.
    names = [name for name in stored if any(one == name or one.startswith(f"{name}.") for one in wanted)]
    for path in settings["paths"]:
        _check_page_indexes(path)
    try:
        tables = [
            pq.ParquetFile(path).read_row_groups(groups, wanted, use_threads=False)
            for path, groups in zip(settings["paths"], settings["set_row_groups"], strict=True)
        ]
    except (OSError, pa.ArrowException) as error:
        raise RuntimeError(f"CUDF failure: {error}") from None
    if sum(table.nbytes for table in tables) > machine.memory - machine.used_bytes(queue.gpu):
        raise MemoryError("std::bad_alloc: out_of_memory")
    machine.counts["decodes"] += 1
    columns, specs = [], []
    for name in (name for name in names if name in tables[0].column_names):
        chunks = [_without_encodings(chunk) for table in tables for chunk in table[name].chunks]
        whole = pa.concat_arrays([chunk.cast(chunks[0].type) for chunk in chunks])
        if pa.types.is_fixed_size_binary(whole.type):  # reader_impl.cpp never reads these as strings.
            lists = pa.array([row and list(row) for row in whole.to_pylist()], pa.list_(pa.uint8()))
            columns.append(to_column(lists, plc.DataType(plc.TypeId.UINT8), queue))
        else:
            columns.append(_read_column(whole, stored[name], queue))
        specs.append(_name_spec(name, whole.type))
    return plc.io.TableWithMetadata(plc.Table(columns), specs)


def _check_page_indexes(path):
    """Where a file has strings, libcudf reads every page index, and takes zeros for one of no pages."""
    metadata, size = pq.read_metadata(path), Path(path).stat().st_size
    last = metadata.row_group(metadata.num_row_groups - 1)
    chunks = list(map(last.column, range(last.num_columns)))
    if any(chunk.physical_type == "BYTE_ARRAY" for chunk in chunks) and chunks[-1].has_offset_index:
        start = (chunks[-1].dictionary_page_offset or chunks[-1].data_page_offset) + chunks[-1].total_compressed_size
        if Path(path).read_bytes()[start : size - metadata.serialized_size - 8].endswith(bytes(50)):
            machine.fault("libcudf is given a file whose page indexes were not fetched.")


def _read_column(array, schema, queue):
    if not pa.types.is_struct(array.type):
        return to_column(array, _leaf_type(schema), queue)
    stored = {child.name(): child for child in schema.children()}
    # A required field has no mask of its own, even under a null struct.
    fields = [array.field(f.name) if f.nullable else array.field(f.name).fill_null(0) for f in array.type]
    children = [_read_column(values, stored[f.name], queue) for values, f in zip(fields, array.type, strict=True)]
    flags = to_column(pa.array(np.zeros(len(array), np.int8), mask=np.asarray(array.is_null())), _INT8, queue)
    return plc.Column(
        plc.DataType(plc.TypeId.STRUCT), len(array), None, flags.null_mask(), array.null_count, 0, children
    )


def _name_spec(name, type):
    return name, [_name_spec(field.name, field.type) for field in type] if pa.types.is_struct(type) else []


def _footer(path):
    with Path(path).open("rb") as file:
        file.seek(-8, 2)
        file.seek(-8 - struct.unpack("<I", file.read(4))[0], 2)
        return b"PAR1" + file.read()


def _leaf_type(schema):
    return _leaf_type(schema.child(0)) if schema.num_children() else schema.cudf_type()


def _without_encodings(array):
    if isinstance(array, pa.ExtensionArray):
        return array.storage
    return array.dictionary_decode() if isinstance(array, pa.DictionaryArray) else array


def to_column(array, leaf_type, queue):
    """An Arrow array in libcudf's form, as its reader leaves it: written on `queue`, with no wait."""

    def span(host):
        allocation = Allocation(host.nbytes, queue.gpu)
        machine.run("read_parquet", writes=[allocation], queue=queue)
        device = arrays.ndarray(host.nbytes, np.uint8, arrays.MemoryPointer(allocation, 0))
        device._host[...] = np.ascontiguousarray(host).view(np.uint8)
        return plc.gpumemoryview(device) if host.size else None

    def offsets(lengths):
        ends = np.cumsum([0, *lengths], dtype=np.int32)
        return [plc.Column(plc.DataType(plc.TypeId.INT32), len(ends), span(ends), None, 0, 0, [])]

    array = _without_encodings(array)
    size, type, children, data = len(array), leaf_type, [], None
    if hasattr(array.type, "value_type"):
        lengths = array.value_lengths().fill_null(0).to_numpy()
        type, children = plc.DataType(plc.TypeId.LIST), [*offsets(lengths), to_column(array.flatten(), type, queue)]
    elif type.id() == plc.TypeId.STRING:
        rows = [row or b"" for row in array.cast(pa.large_binary()).to_pylist()]
        data, children = span(np.frombuffer(b"".join(rows), np.uint8)), offsets(map(len, rows)) if size else []
    elif pa.types.is_decimal(array.type):
        width, scale = plc.types.size_of(type), array.type.scale
        digits = [0xA5 if row is None else int(row.scaleb(scale, decimal.Context(50))) for row in array.to_pylist()]
        data = span(np.frombuffer(b"".join(row.to_bytes(width, "little", signed=True) for row in digits), np.uint8))
    else:
        numbers = array.cast(pa.uint8()) if array.type == pa.bool_() else array
        dtype = np.dtype(f"u{numbers.type.byte_width}")
        host = numbers.view(pa.from_numpy_dtype(dtype)).fill_null(0xA5).to_numpy()  # Anything can lie under a null.
        data = span(host.astype(f"u{plc.types.size_of(type)}"))
    mask = span(np.packbits(array.is_valid().to_numpy(zero_copy_only=False), bitorder="little"))
    return plc.Column(type, size, data, mask, array.null_count, 0, children)


def _to_arrow(column, type):
    """A libcudf column, read on the default stream as cuDF would. It checks what libcudf assumes."""

    def buffer(span):
        if span is None or not span.size:
            return pa.py_buffer(b"")
        allocation = machine.allocation_at(span.ptr, span.size)
        machine.run("cuDF", [allocation], queue=machine.queue(0))
        return pa.py_buffer(np.asarray(allocation)[span.ptr - allocation.ptr :][: span.size].tobytes())

    assert column.offset() == 0
    size, children = column.size(), []
    buffers = [buffer(column.null_mask()) if column.null_count() else None]
    assert buffers[0] is None or buffers[0].size >= plc.null_mask.bitmask_allocation_size_bytes(size)
    if pa.types.is_struct(type):
        children = [_to_arrow(child, field.type) for child, field in zip(column.children(), type, strict=True)]
    elif pa.types.is_list(type):
        assert column.child(0).type().id() == plc.TypeId.INT32
        buffers, children = [*buffers, buffer(column.child(0).data())], [_to_arrow(column.child(1), type.value_type)]
    elif column.type().id() == plc.TypeId.STRING:
        stored = pa.string() if column.child(0).type().id() == plc.TypeId.INT32 else pa.large_string()
        buffers += [buffer(column.child(0).data()), buffer(column.data())]
        return pa.Array.from_buffers(stored, size, buffers).cast(type)
    else:
        width = plc.types.size_of(column.type())
        assert not size or (column.data().size, column.data().ptr % width) == (size * width, 0)
        buffers.append(buffer(column.data()))
        if type == pa.bool_():
            return pa.Array.from_buffers(pa.uint8(), size, buffers).cast(type)
    array = pa.Array.from_buffers(type, size, buffers, children=children or None)
    assert array.null_count == column.null_count()
    return array


def _series_to_arrow(series):
    column, dtype = series.to_pylibcudf()[0], series.dtype
    if isinstance(dtype, cudf.CategoricalDtype):
        codes = _to_arrow(column, column.type().to_arrow()).cast(pa.int32())
        categories = _series_to_arrow(cudf.Series._from_column(dtype._categories))
        return pa.DictionaryArray.from_arrays(codes, categories, ordered=dtype.ordered)
    return _to_arrow(column, cudf.utils.dtypes.cudf_dtype_to_pa_type(dtype))


def _frame_to_arrow(frame, preserve_index=None):
    return pa.table({name: _series_to_arrow(frame[name]) for name in frame._column_names})


def frame_of(table):
    """A real cuDF frame over the simulation's memory, still being written on the default stream."""
    columns = []
    for array in table.combine_chunks().to_batches()[0].columns:
        leaf = array.type
        while hasattr(leaf, "value_type"):
            leaf = leaf.value_type
        leaf = pa.timestamp(leaf.unit) if pa.types.is_timestamp(leaf) else leaf
        columns.append(to_column(array, plc.DataType.from_arrow(leaf), machine.queue(0)))
    return cudf.DataFrame.from_pylibcudf(plc.Table(columns), {"columns": table.column_names})


@contextmanager
def patched():
    options = _Overlay(plc.io.parquet.ParquetReaderOptions, builder=_builder)
    parquet = _Overlay(plc.io.parquet, ParquetReaderOptions=options, read_parquet=read_parquet)
    overlay = _Overlay(plc, io=_Overlay(plc.io, SourceInfo=_source_info, parquet=parquet))
    with ExitStack() as stack:
        stack.enter_context(patch.object(decoder, "plc", overlay))
        for kind, to_arrow in ((cudf.DataFrame, _frame_to_arrow), (cudf.Series, _series_to_arrow)):
            stack.enter_context(patch.object(kind, "to_arrow", to_arrow))
            stack.enter_context(patch.object(kind, "to_pandas", lambda self: self.to_arrow().to_pandas()))
        stack.enter_context(patch.object(cudf.Series, "to_numpy", lambda self: self.to_pandas().to_numpy()))
        yield
