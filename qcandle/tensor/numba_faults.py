"""Errors from a `QTensor`'s methods in Numba.

Numba drops an exception that is raised inside `prange`, and returns what the loop left unwritten. So a fault is also
put in the mailbox of the thread that called from Python, and raised as that call returns.
"""

import ctypes
import threading
from enum import IntEnum
from typing import Any

from numba import types
from numba.core import cgutils

from qcandle.errors import BadIndexError, InputError


class Fault(IntEnum):
    ROW, LENGTH = 1, 2


_ERRORS = {
    Fault.ROW: (BadIndexError, "the QTensor has no such row"),
    Fault.LENGTH: (InputError, "the array is not as long as a row of the QTensor"),
}
_mailboxes: dict[int, ctypes.c_int64] = {}  # by thread. None is freed, since a generator can keep its address.


def _empty_mailbox() -> int:
    mailbox = _mailboxes.setdefault(threading.get_ident(), ctypes.c_int64())
    mailbox.value = 0
    return ctypes.addressof(mailbox)


def _constant(c: Any, value: object) -> Any:
    return c.pyapi.unserialize(c.pyapi.serialize_object(value))


def open_mailbox(c: Any) -> Any:
    """While unboxing: the address of the calling thread's."""
    function = _constant(c, _empty_mailbox)
    address = c.pyapi.call_function_objargs(function, [])
    mailbox = c.unbox(types.uintp, address).value
    c.pyapi.decref(address)
    c.pyapi.decref(function)
    return mailbox


def raise_if(context: Any, builder: Any, condition: Any, fault: Fault, mailbox: Any) -> None:
    """A tensor that is a global has no mailbox."""
    error, message = _ERRORS[fault]
    with cgutils.if_unlikely(builder, condition):
        with builder.if_then(cgutils.is_not_null(builder, mailbox)):
            builder.store(cgutils.intp_t(fault.value), builder.inttoptr(mailbox, cgutils.intp_t.as_pointer()))
        context.call_conv.return_user_exc(builder, error, (message,))


def deliver(c: Any, mailbox: Any) -> None:
    """As the call returns to Python."""
    posted = c.builder.load(c.builder.inttoptr(mailbox, cgutils.intp_t.as_pointer()))
    for fault, (error, message) in _ERRORS.items():
        with cgutils.if_unlikely(c.builder, c.builder.icmp_signed("==", posted, posted.type(fault.value))):
            c.pyapi.err_clear()
            c.pyapi.err_set_string(_constant(c, error), message)
            c.builder.ret(c.pyapi.get_null_object())
