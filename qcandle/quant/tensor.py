"""Pickles from version 0.1 look for `QTensor` here."""

from qcandle import QTensor

__all__ = ["QTensor"]
