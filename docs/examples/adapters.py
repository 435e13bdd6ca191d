"""Loads a LoRA adapter, and compares it with the base model. Usage: python adapters.py DEPLOYMENT FOLDER"""

import sys

import octavo

with octavo.connect(sys.argv[1]) as client:
    client.load_adapter("trial", sys.argv[2])
    try:
        for adapter in (None, "trial"):
            [result] = client.generate("Dear customer,", adapter=adapter, max_new_tokens=8)
            print(f"{adapter or 'base'}: {result.text!r}")
    finally:
        client.unload_adapter("trial")
