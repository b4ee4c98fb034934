"""The operators, the backends that implement them, and the choice among those."""
