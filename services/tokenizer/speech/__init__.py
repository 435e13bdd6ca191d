"""Speech models: sound files, their features, and the windows by which a long one is transcribed."""
