from google.protobuf import struct_pb2 as _struct_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class CheckResponse(_message.Message):
    __slots__ = ("ok_response", "dynamic_metadata")
    class Header(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class HeaderOption(_message.Message):
        __slots__ = ("header",)
        HEADER_FIELD_NUMBER: _ClassVar[int]
        header: CheckResponse.Header
        def __init__(self, header: _Optional[_Union[CheckResponse.Header, _Mapping]] = ...) -> None: ...
    class OkResponse(_message.Message):
        __slots__ = ("headers",)
        HEADERS_FIELD_NUMBER: _ClassVar[int]
        headers: _containers.RepeatedCompositeFieldContainer[CheckResponse.HeaderOption]
        def __init__(self, headers: _Optional[_Iterable[_Union[CheckResponse.HeaderOption, _Mapping]]] = ...) -> None: ...
    OK_RESPONSE_FIELD_NUMBER: _ClassVar[int]
    DYNAMIC_METADATA_FIELD_NUMBER: _ClassVar[int]
    ok_response: CheckResponse.OkResponse
    dynamic_metadata: _struct_pb2.Struct
    def __init__(self, ok_response: _Optional[_Union[CheckResponse.OkResponse, _Mapping]] = ..., dynamic_metadata: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ...) -> None: ...
