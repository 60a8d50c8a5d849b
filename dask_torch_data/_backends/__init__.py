"""The places where chunks live. Each answers the same requests for rows."""
