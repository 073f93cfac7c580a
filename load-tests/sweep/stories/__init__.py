"""The order of a case's steps: up to its moment, through its fault, and back to health."""
