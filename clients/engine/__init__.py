"""The engines, which train a round's clients.

The plain engine trains one client at a time. A stack trains several clients in one pass, with a
leading axis of clients on each tensor. Lanes train clients side by side, each on its own copy of
the model and its own GPU stream.
"""

__all__: list[str] = []
