"""How a recording becomes a transcript: window by window, on the generation engine."""
