"""The messages that we use of Triton's schema. They live in a pool of their own, apart from any client's."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto

_NAMED = "1 name string, 2 version string"
_INFER = "1 model_name string, 2 model_version string, 3 id string, 4 parameters map"
_TENSOR = "1 name string, 2 datatype string, 3 shape int64*"
# Each field's number, name and type. A star marks a repeated field, and `map` is from names to `InferParameter`.
_MESSAGES = {
    "ServerLiveRequest": "",
    "ServerLiveResponse": "1 live bool",
    "ServerReadyRequest": "",
    "ServerReadyResponse": "1 ready bool",
    "ModelReadyRequest": _NAMED,
    "ModelReadyResponse": "1 ready bool",
    "ServerMetadataRequest": "",
    "ServerMetadataResponse": f"{_NAMED}, 3 extensions string*",
    "ModelMetadataRequest": _NAMED,
    "ModelMetadataResponse": (
        "1 name string, 2 versions string*, 3 platform string, 4 inputs TensorMetadata*, 5 outputs TensorMetadata*"
    ),
    "TensorMetadata": _TENSOR,
    "ModelConfigRequest": _NAMED,
    "ModelConfigResponse": "1 config ModelConfig",
    "ModelConfig": (
        "1 name string, 2 platform string, 4 max_batch_size int32, 5 input ModelInput*, 6 output ModelOutput*, "
        "17 backend string, 19 model_transaction_policy ModelTransactionPolicy"
    ),
    "ModelInput": "1 name string, 2 data_type DataType, 4 dims int64*, 8 optional bool",
    "ModelOutput": "1 name string, 2 data_type DataType, 3 dims int64*",
    "ModelTransactionPolicy": "1 decoupled bool",
    "RepositoryIndexRequest": "1 repository_name string, 2 ready bool",
    "RepositoryIndexResponse": "1 models ModelIndex*",
    "ModelIndex": f"{_NAMED}, 3 state string",
    "ModelInferRequest": f"{_INFER}, 5 inputs InferInput*, 6 outputs RequestedOutput*, 7 raw_input_contents bytes*",
    "InferInput": f"{_TENSOR}, 4 parameters map, 5 contents InferTensorContents",
    "RequestedOutput": "1 name string, 2 parameters map",
    "ModelInferResponse": f"{_INFER}, 5 outputs TensorMetadata*, 6 raw_output_contents bytes*",
    "ModelStreamInferResponse": "1 error_message string, 2 infer_response ModelInferResponse",
    "InferParameter": (
        "1 bool_param bool, 2 int64_param int64, 3 string_param string, 4 double_param double, 5 uint64_param uint64"
    ),
    "InferTensorContents": (
        "1 bool_contents bool*, 2 int_contents int32*, 3 int64_contents int64*, 4 uint_contents uint32*, "
        "5 uint64_contents uint64*, 6 fp32_contents float*, 7 fp64_contents double*, 8 bytes_contents bytes*"
    ),
}
_DATA_TYPES = "INVALID BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 STRING BF16"


def _add_fields(message: Any, owner: str, fields: str) -> None:
    for number, name, kind in map(str.split, filter(None, fields.split(", "))):
        if kind == "map":
            entry = message.nested_type.add(name="ParametersEntry", options={"map_entry": True})
            _add_fields(entry, owner, "1 key string, 2 value InferParameter")
            kind = f"{owner}.ParametersEntry*"
        label = _Field.LABEL_REPEATED if kind.endswith("*") else _Field.LABEL_OPTIONAL
        field, kind = message.field.add(name=name, number=int(number), label=label), kind.removesuffix("*")
        if kind.islower():
            field.type = _Field.Type.Value(f"TYPE_{kind.upper()}")
        else:
            field.type = _Field.TYPE_ENUM if kind == "DataType" else _Field.TYPE_MESSAGE
            field.type_name = f".inference.{kind}"


def _build() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="triton.proto", package="inference", syntax="proto3")
    types = [{"name": f"TYPE_{name}", "number": number} for number, name in enumerate(_DATA_TYPES.split())]
    file.enum_type.add(name="DataType", value=types)
    for name, fields in _MESSAGES.items():
        _add_fields(message := file.message_type.add(name=name), name, fields)
        if name == "InferParameter":  # it is one of several, so that false is sent too
            message.oneof_decl.add(name="parameter_choice")
            for field in message.field:
                field.oneof_index = 0
    built = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString())
    return {name: message_factory.GetMessageClass(one) for name, one in built.message_types_by_name.items()}


MESSAGES = _build()
