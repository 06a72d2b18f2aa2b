"""What BytePS keeps in `byteps.misc`."""
