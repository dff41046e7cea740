"""Conversions between ways of writing a rotation. Quaternions are (x, y, z, w); leading axes are kept."""

import numpy as np


def quaternion_to_matrix(quaternion: np.ndarray) -> np.ndarray:
    x, y, z, w = np.moveaxis(quaternion / np.linalg.norm(quaternion, axis=-1, keepdims=True), -1, 0)
    rows = [
        [1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w)],
        [2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w)],
        [2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y)],
    ]
    return np.stack([np.stack(row, axis=-1) for row in rows], axis=-2)


def matrix_to_quaternion(matrix: np.ndarray) -> np.ndarray:
    """The one with w >= 0."""
    transposed = np.swapaxes(matrix, -1, -2)
    trace = np.trace(matrix, axis1=-2, axis2=-1)
    outer = np.empty((*matrix.shape[:-2], 4, 4))  # 4 q qT: its longest row is the safest multiple of q
    outer[..., :3, :3] = matrix + transposed + (1 - trace)[..., None, None] * np.eye(3)
    outer[..., 3, :3] = outer[..., :3, 3] = (matrix - transposed)[..., [2, 0, 1], [1, 2, 0]]
    outer[..., 3, 3] = 1 + trace
    longest = np.diagonal(outer, axis1=-2, axis2=-1).argmax(-1)
    row = np.take_along_axis(outer, longest[..., None, None], axis=-2)[..., 0, :]
    return row / np.linalg.norm(row, axis=-1, keepdims=True) * np.where(row[..., 3:] < 0, -1, 1)


def quaternion_to_axis_angle(quaternion: np.ndarray) -> np.ndarray:
    """The angle runs from 0 to 2 pi, so a negative w is not folded back."""
    sine = np.linalg.norm(quaternion[..., :3], axis=-1, keepdims=True)
    return quaternion[..., :3] * 2 * np.arctan2(sine, quaternion[..., 3:]) / np.maximum(sine, 1e-12)


def axis_angle_to_quaternion(vector: np.ndarray) -> np.ndarray:
    angle = np.linalg.norm(vector, axis=-1, keepdims=True)
    return np.concatenate([vector * np.sinc(angle / (2 * np.pi)) / 2, np.cos(angle / 2)], axis=-1)


def euler_to_matrix(angles: np.ndarray) -> np.ndarray:
    """Roll, pitch and yaw about the fixed x, y and z axes."""
    roll, pitch, yaw = (quaternion_to_matrix(axis_angle_to_quaternion(angles * axis)) for axis in np.eye(3))
    return yaw @ pitch @ roll


def matrix_to_euler(matrix: np.ndarray) -> np.ndarray:
    level = np.hypot(matrix[..., 0, 0], matrix[..., 1, 0])
    locked = level < 1e-8  # looking straight up or down, where only roll - yaw is known
    roll = np.where(
        locked, np.arctan2(-matrix[..., 1, 2], matrix[..., 1, 1]), np.arctan2(matrix[..., 2, 1], matrix[..., 2, 2])
    )
    yaw = np.where(locked, 0, np.arctan2(matrix[..., 1, 0], matrix[..., 0, 0]))
    return np.stack([roll, np.arctan2(-matrix[..., 2, 0], level), yaw], axis=-1)


def matrix_to_6d(matrix: np.ndarray, interleaved: bool) -> np.ndarray:
    """The first two columns: row by row if `interleaved`, else one after the other."""
    columns = matrix[..., :2] if interleaved else np.swapaxes(matrix[..., :2], -1, -2)
    return columns.reshape(*matrix.shape[:-2], 6)


def matrix_from_6d(values: np.ndarray, interleaved: bool) -> np.ndarray:
    first, second = (values[..., 0::2], values[..., 1::2]) if interleaved else (values[..., :3], values[..., 3:])
    first = first / np.linalg.norm(first, axis=-1, keepdims=True)
    second = second - (first * second).sum(-1, keepdims=True) * first
    second = second / np.linalg.norm(second, axis=-1, keepdims=True)
    return np.stack([first, second, np.cross(first, second)], axis=-1)
