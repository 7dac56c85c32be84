"""Gives `Seq2SeqTrainer` its `ds_plugin` argument."""

from transformers.trainer_seq2seq import Seq2SeqTrainer

from hf_dsplugin.integrations.trainer import with_plugin_argument

Seq2SeqTrainer.__init__ = with_plugin_argument(Seq2SeqTrainer.__init__)
