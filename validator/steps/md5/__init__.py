"""Step 2: are the tensors that were to stay unquantized byte-identical?"""
