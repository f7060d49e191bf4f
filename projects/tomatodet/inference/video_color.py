"""Converting decoded video frames to the standard-range, BT.709 colors that the detectors are trained on."""

from functools import cache

import av
import cv2
import numpy as np

# Transfer characteristics, as ITU-T H.273 numbers them.
_PQ, _HLG = 16, 18
# Linear RGB to BT.709's primaries, by H.273's number: BT.2020 (from BT.2087), and Display P3.
_TO_BT709 = {
    9: np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]),
    12: np.array([[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]]),
}
_BT2020_LUMINANCE = np.array([[0.2627, 0.6780, 0.0593]])
# BT.2408's diffuse white, which becomes standard-range white, and HLG's nominal peak; in cd/m2.
_REFERENCE_WHITE, _HLG_PEAK = 203, 1000
_HLG_SYSTEM_GAMMA, _SDR_GAMMA = 1.2, 2.4
# Tone mapping is linear up to this fraction of white, and compresses what is brighter.
_KNEE = 0.75
_MAX_CODE = 2**16 - 1
_STRIP_HEIGHT = 32  # rows converted at once, so that the intermediate arrays stay in the CPU's cache


def convert_to_bgr(frame: av.VideoFrame) -> np.ndarray:
    """Return `frame` as (H, W, 3) BGR uint8, following its color matrix, range, primaries and transfer."""
    transfer, gamut_matrix = frame.color_trc, _TO_BT709.get(frame.color_primaries)
    if transfer not in (_PQ, _HLG) and gamut_matrix is None:
        return frame.to_ndarray(format="bgr24")
    to_bgr = (np.eye(3) if gamut_matrix is None else gamut_matrix)[::-1].copy()
    rgb = frame.to_ndarray(format="rgb48le")
    strips = (rgb[top : top + _STRIP_HEIGHT] for top in range(0, len(rgb), _STRIP_HEIGHT))
    return np.vstack([_convert_strip(strip, transfer, to_bgr) for strip in strips])


def _convert_strip(rgb: np.ndarray, transfer: int, to_bgr: np.ndarray) -> np.ndarray:
    """Convert (H, W, 3) 16-bit RGB to 8-bit BGR; `to_bgr` is the (3, 3) matrix for linear light."""
    source = _get_decoding_table(transfer).take(rgb)
    linear = cv2.transform(source, to_bgr)
    gain: np.ndarray = np.ones(rgb.shape[:2], np.float32)
    if transfer == _HLG:  # from scene light to display light
        luminance = np.maximum(cv2.transform(source, _BT2020_LUMINANCE), 1e-9)
        gain = np.exp(np.log(luminance) * (_HLG_SYSTEM_GAMMA - 1)) * (_HLG_PEAK / _REFERENCE_WHITE)
    if transfer in (_PQ, _HLG):  # one gain for all channels of a highlight leaves its hue unchanged
        blue, green, red = cv2.split(linear)
        peak = np.maximum(cv2.max(cv2.max(blue, green), red) * gain, _KNEE)
        gain *= (_KNEE + (1 - _KNEE) * np.tanh((peak - _KNEE) / (1 - _KNEE))) / peak
    # OpenCV saturates, which clips colors outside BT.709's gamut.
    codes: np.ndarray = cv2.multiply(linear, cv2.merge([gain] * 3), scale=_MAX_CODE, dtype=cv2.CV_16U)
    return _get_encoding_table().take(codes)


@cache
def _get_decoding_table(transfer: int) -> np.ndarray:
    """Return the linear light of each 16-bit code, by BT.2100's formulas or else BT.1886's."""
    signal = np.linspace(0, 1, _MAX_CODE + 1)
    if transfer == _HLG:
        logarithmic = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        linear = np.where(signal <= 0.5, signal**2 / 3, logarithmic)
    elif transfer == _PQ:
        power = signal ** (1 / 78.84375)
        ratio = np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)
        linear = 10_000 / _REFERENCE_WHITE * ratio ** (1 / 0.1593017578125)
    else:
        linear = signal**_SDR_GAMMA
    return linear.astype(np.float32)


@cache
def _get_encoding_table() -> np.ndarray:
    """Return the 8-bit BT.1886 code of each 16-bit linear value."""
    signal = np.linspace(0, 1, _MAX_CODE + 1) ** (1 / _SDR_GAMMA)
    return (255 * signal).round().astype(np.uint8)
