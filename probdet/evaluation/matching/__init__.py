"""Which object each detection is on, and whether it is correct."""
