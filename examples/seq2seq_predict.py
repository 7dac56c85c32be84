"""Translates with Seq2SeqTrainer: seven sentences give seven rows, on any number of ranks.

torchrun --nproc-per-node 2 examples/seq2seq_predict.py [MODEL]
"""

import sys
import tempfile

from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, Seq2SeqTrainer, Seq2SeqTrainingArguments

from hf_dsplugin import DSPlugin

name = sys.argv[1] if len(sys.argv) > 1 else "google/flan-t5-small"
plugin = DSPlugin()
model = AutoModelForSeq2SeqLM.from_pretrained(name, ds_plugin=plugin)
tokenizer = AutoTokenizer.from_pretrained(name)

data = [tokenizer(f"Translate to German: I have {number} books.") for number in range(2, 9)]
arguments = Seq2SeqTrainingArguments(tempfile.gettempdir(), predict_with_generate=True, per_device_eval_batch_size=2)
trainer = Seq2SeqTrainer(model, arguments, processing_class=tokenizer, ds_plugin=plugin)
rows = trainer.predict(data, max_new_tokens=12).predictions

if plugin.is_main_process:
    for row in rows:
        print(tokenizer.decode(row[row >= 0], skip_special_tokens=True))
