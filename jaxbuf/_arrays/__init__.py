"""The containers in which the state keeps its arrays.

They order their own reads and writes (see `_xla/order.py`), so the code that uses them need not.
"""
