"""FSDP2, checks of what it assumes, and an exact variant with the bits of plain torch."""
