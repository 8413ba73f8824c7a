"""SentencePiece vocabularies: `tokenizer.ggml.model` is "llama"."""

import re
from collections.abc import Mapping
from typing import Any

from qcandle.errors import FormatError
from qcandle.files.values import setting
from qcandle.once import built_once
from qcandle.text.scheme import Scheme
from qcandle.text.vocabulary import OWN_PREFIX, PREFIX, TokenType, Vocabulary, scores
from qcandle.text.windows import MARGIN, encode_in_windows

SPACE = "▁"
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
_CONTINUATION_BYTES = frozenset(BYTE_TOKENS[0x80:0xC0])  # in UTF-8, no character starts with one


def spelled(piece: str) -> bytes:
    if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
        return bytes.fromhex(piece[3:5])
    return piece.replace(SPACE, " ").encode("utf-8", "surrogateescape")


class SentencePiece(Scheme):
    adds_bos = True

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self.vocabulary = Vocabulary(metadata, {"unknown": 0, "bos": 1, "eos": 2})
        self.adds_space = setting(metadata, PREFIX + "add_space_prefix", bool, True)
        self._space_before_space: bool = setting(metadata, OWN_PREFIX + "space_before_space", bool, True)
        self._scores = scores(metadata, self.vocabulary)

    @built_once
    def _processor(self) -> tuple[Any, list[int]]:
        """The library is strict about special pieces, so it gets a vocabulary of its own, and a table back to ours."""
        from sentencepiece import SentencePieceProcessor
        from sentencepiece import sentencepiece_model_pb2 as proto

        model = proto.ModelProto()
        ids = self.vocabulary.encodable()
        unknown = self.vocabulary.unknown or 0
        model.trainer_spec.model_type = proto.TrainerSpec.BPE
        model.trainer_spec.byte_fallback = True
        model.normalizer_spec.add_dummy_prefix = model.normalizer_spec.remove_extra_whitespaces = False
        model.pieces.add(piece="<no such piece>", type=TokenType.UNKNOWN)
        ours = [unknown]
        for byte, text in enumerate(BYTE_TOKENS):
            model.pieces.add(piece=text, type=TokenType.BYTE)
            ours.append(ids.pop(text, ids.get(chr(byte), unknown) if byte < 128 else unknown))
        for text, token in ids.items():
            if "\0" not in text:
                model.pieces.add(piece=text, score=self._scores[token])
                ours.append(token)
        try:
            return SentencePieceProcessor(model_proto=model.SerializeToString()), ours
        except RuntimeError as error:
            raise FormatError(f"the file's SentencePiece vocabulary cannot be used: {error}") from None

    def _encode_whole(self, text: str) -> list[int]:
        processor, ours = self._processor
        return [ours[token] for token in processor.encode(text)]

    def _encode_start(self, window: str) -> tuple[list[int], int]:
        """Nothing merged across the gap between two tokens, so encoding can start afresh there."""
        processor, ours = self._processor
        tokens = processor.encode(window)
        length = len(window)
        settled = len(tokens)
        dropped = 0
        for index in range(len(tokens) - 1, 0, -1):
            piece = processor.id_to_piece(tokens[index])
            if piece in _CONTINUATION_BYTES:
                continue
            dropped += 1 if processor.is_byte(tokens[index]) else len(piece)
            settled = index
            length = len(window) - dropped
            if dropped >= MARGIN:
                break
        return [ours[token] for token in tokens[:settled]], length

    def encode(self, text: str, *, may_add_space: bool = True) -> list[int]:
        if self.adds_space and may_add_space and (self._space_before_space or not text.startswith((" ", SPACE))):
            text = " " + text
        return encode_in_windows(text, self._encode_whole, self._encode_start)

    def piece(self, token: int) -> bytes:
        return spelled(self.vocabulary.tokens[token])
