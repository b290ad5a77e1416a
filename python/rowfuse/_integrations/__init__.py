"""The seams of other libraries, none of which is imported until a caller has it."""
