"""A file for each task. It declares the task, and holds its options, pipeline and reference checks."""
