"""The places where chunks are kept. Each answers the same requests for rows."""
