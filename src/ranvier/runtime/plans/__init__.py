"""From a model and its inputs to prepared steps. `repertoire` is the way in."""
