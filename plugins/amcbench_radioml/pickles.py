"""Pickled datasets: a dict from (class, SNR) to frames, or plain arrays."""

import re
import reprlib
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from amcbench import Frames, InputError
from amcbench_arrays import from_arrays, to_named_arrays, unpickle

_SNR = re.compile(r"(?i)\s*(?:snr[ _=]?)?([-+]?\d+(\.\d*)?)[ _]?(db)?\s*")
_EXPECTED_LAYOUT = "a dict {(class, SNR): frames [n, 2, L]}"


def is_pickle(header: bytes) -> bool:
    # Protocols 0 and 1 have no header: they start with a dict, list or global opcode.
    signature = rb"\x80[\x02-\x05]|\([dl][p(.]|[}\]][q(.]|c[\w.]+\n\w+\n[p(q]"
    return re.match(signature, header) is not None


def read_pickled_frames(stream: IO[bytes]) -> Frames:
    content = unpickle(stream)
    if (
        isinstance(content, dict)
        and content
        and all(isinstance(key, str | bytes) for key in content)
    ):
        return from_arrays(to_named_arrays({_to_str(key): value for key, value in content.items()}))
    if isinstance(content, tuple | list) and len(content) in (2, 3) and np.ndim(content[0]) > 1:
        return from_arrays(to_named_arrays(content))
    if not isinstance(content, dict):
        raise InputError(f"the pickle is not {_EXPECTED_LAYOUT}. Save other arrays as .npz")
    cells = [(*_parse_key(key), _to_frames(key, content.pop(key))) for key in list(content)]
    cells = [cell for cell in cells if len(cell[2])]
    if not cells:
        raise InputError("the pickle holds no frames")
    lengths = {frames.shape[2]: (name, snr) for name, snr, frames in cells}
    if len(lengths) > 1:
        description = ", ".join(
            f"{length} samples in {key}" for length, key in list(lengths.items())[:3]
        )
        raise InputError(
            f"the pickle has mixed frame lengths: {description}. Cut the frames to one length"
        )

    order = sorted(range(len(cells)), key=lambda index: cells[index][:2])
    counts = [len(cells[index][2]) for index in order]
    labels, snrs = (
        np.repeat([cells[index][field_index] for index in order], counts) for field_index in (0, 1)
    )
    ends = dict(zip(order, np.cumsum(counts), strict=True))
    dtype = np.result_type(np.float32, *{frames.dtype for *_, frames in cells})
    iq = np.empty((len(labels), 2, *lengths), dtype)
    # Freeing each cell once it is copied, newest first, keeps one copy of the data in memory.
    while cells:
        *_, frames = cells.pop()
        end = ends[len(cells)]
        iq[end - len(frames) : end] = frames
    return Frames(iq, labels, None if np.isnan(snrs).all() else snrs)


def _to_str(value: str | bytes | int) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def _parse_key(key: object) -> tuple[str, float]:
    """Return a key's class and SNR. "10dB" is an SNR; other text (MIGOU's distances) is NaN."""
    match key:
        case (int(snr) | float(snr), bytes(name) | str(name)) if (
            _SNR.fullmatch(_to_str(name)) is None
        ):
            return _to_str(name), snr
        case (bytes(name) | str(name) | int(name), int(snr) | float(snr)):
            return _to_str(name), snr
        case (bytes(name) | str(name) | int(name), bytes(text) | str(text)):
            number = _SNR.fullmatch(_to_str(text))
            return _to_str(name), float(number[1]) if number else np.nan
    raise InputError(
        f"the pickle has the key {reprlib.repr(key)}, so it is not {_EXPECTED_LAYOUT}. Save other "
        "arrays as .npz"
    )


def _to_frames(key: object, value: Any) -> NDArray[Any]:
    try:
        frames = np.asarray(value)
    except ValueError:
        raise InputError(f"{key} has mixed frame lengths. Cut the frames to one length") from None
    if frames.shape[:1] == (0,):
        return frames
    if frames.dtype.kind == "c" and frames.ndim == 2:
        return np.stack([frames.real, frames.imag], axis=1)
    if frames.dtype.kind in "iuf" and frames.ndim == 3 and 2 in frames.shape[1:]:
        return frames if frames.shape[1] == 2 else frames.swapaxes(1, 2)
    raise InputError(f"{key} holds {frames.dtype} {list(frames.shape)}, not frames [n, 2, L]")
