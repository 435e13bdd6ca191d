"""Prints the three best beams of a search. Usage: python beams.py DEPLOYMENT"""

import sys

import octavo

with octavo.connect(sys.argv[1]) as client:
    for beam in client.generate("The best way to learn is", num_beams=4, num_return_sequences=3, max_new_tokens=6):
        print(f"{beam.score:.3f} {beam.text!r}")
