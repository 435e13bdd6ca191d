"""Images in a chat: decoding them, processing them, and giving them their place in the prompt."""
