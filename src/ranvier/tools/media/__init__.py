"""From the user's pictures, sounds, arrays and labels to a model's inputs and answers."""
