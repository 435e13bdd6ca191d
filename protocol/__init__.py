"""What the actors share: messages, their encoding, sockets, settings and limits. It imports no other part."""
