"""FSDP2, the checks that it lacks, and its form that has the bits of plain torch."""
