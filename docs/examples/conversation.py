"""Streams a chat of two turns. Usage: python conversation.py DEPLOYMENT"""

import sys

import octavo

messages = []
with octavo.connect(sys.argv[1]) as client:
    for question in ("What is the capital of France?", "And of Italy?"):
        print(">", question)
        messages.append({"role": "user", "content": question})
        answer = ""
        for piece in client.stream(messages, max_new_tokens=20):
            print(piece, end="", flush=True)
            answer += piece.text
        print()
        # The server keeps no conversation. Each turn sends all of it, and the prefix cache spares the work.
        messages.append({"role": "assistant", "content": answer})
