"""The parts of XLA's protobuf messages that tpunb reads, built at import so that they suit any `protobuf` package.

The numbers are those of TSL's `xplane.proto`, and of XLA's `hlo.proto` and `xla_data.proto`. A field that is declared
as bytes is really a message. It is left unparsed until it is needed, since a parsed message is many times as large.
"""

from __future__ import annotations

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Each field is "number type", where the type is a scalar's or another message's, and `*` means that it is repeated.
_MESSAGES = {
    "Space": {"planes": "1 bytes*", "errors": "2 bytes*", "warnings": "3 bytes*", "hostnames": "4 bytes*"},
    "Plane": {
        "name": "2 bytes",
        "lines": "3 bytes*",
        "event_metadata": "4 EventMetadataEntry*",
        "stat_metadata": "5 StatMetadataEntry*",
        "stats": "6 Stat*",
    },
    "Line": {"id": "1 int64", "name": "2 bytes", "timestamp_ns": "3 int64", "events": "4 bytes*"},
    "Event": {"metadata_id": "1 int64", "offset_ps": "2 int64", "duration_ps": "3 int64", "stats": "4 Stat*"},
    "Stat": {
        "metadata_id": "1 int64",
        "double": "2 double",
        "uint": "3 uint64",
        "int": "4 int64",
        "text": "5 bytes",
        "bytes": "6 bytes",
        "reference": "7 uint64",
    },
    "EventMetadataEntry": {"key": "1 int64", "value": "2 EventMetadata"},
    "EventMetadata": {"id": "1 int64", "name": "2 bytes", "display_name": "4 bytes", "stats": "5 Stat*"},
    "StatMetadataEntry": {"key": "1 int64", "value": "2 StatMetadata"},
    "StatMetadata": {"id": "1 int64", "name": "2 bytes"},
    # Many events, read as one. `columns.py` says how that works.
    "Events": {"metadata_id": "1 int64*", "offset_ps": "2 int64*", "duration_ps": "3 int64*", "stats": "4 Stats"},
    "Stats": {"metadata_id": "1 int64*", "uint": "3 int64*", "int": "4 int64*"},
    # A compiled program.
    "Hlo": {"module": "1 Module"},
    "Module": {"computations": "3 Computation*", "id": "5 int64", "frames": "17 FrameIndex"},
    "Computation": {"instructions": "2 Instruction*", "id": "5 int64"},
    "Instruction": {
        "name": "1 bytes",
        "opcode": "2 bytes",
        "origin": "7 Origin",
        "fusion_kind": "11 bytes",
        "id": "35 int64",
        "operands": "36 int64*",
        "callees": "38 int64*",
    },
    "Origin": {"file": "3 bytes", "line": "4 int32", "frame": "15 int32"},
    "FrameIndex": {"files": "1 bytes*", "locations": "3 Location*", "frames": "4 Frame*"},
    "Location": {"file": "1 int32", "line": "3 int32"},
    "Frame": {"location": "1 int32", "parent": "2 int32"},
}


def _build() -> dict[str, Any]:
    field_type = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="tpunb.proto", package="tpunb")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, declaration in fields.items():
            number, kind = declaration.rstrip("*").split()
            label = field_type.LABEL_REPEATED if declaration.endswith("*") else field_type.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=int(number), label=label)
            if kind in _MESSAGES:
                field.type, field.type_name = field_type.TYPE_MESSAGE, f".tpunb.{kind}"
            else:
                field.type = getattr(field_type, f"TYPE_{kind.upper()}")
    described = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString())
    return {name: message_factory.GetMessageClass(one) for name, one in described.message_types_by_name.items()}


MESSAGES = _build()


def text(data: bytes) -> str:
    return data.decode(errors="replace")
