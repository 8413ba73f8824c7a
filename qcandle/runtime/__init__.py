"""Running a model: `Runner`, and the `Context` that holds one text."""
