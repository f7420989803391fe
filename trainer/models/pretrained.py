"""A model's small files: all that is needed to check the inputs and render the data, before any weights load."""

import contextlib
import copy
import pickle
from collections.abc import Iterator, Sequence
from typing import Any

import transformers
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedModel

from kfp_rlhf.trainer.console import say
from kfp_rlhf.trainer.data import templates
from kfp_rlhf.trainer.data.render import Renderer
from kfp_rlhf.trainer.errors import InputError, first_line
from kfp_rlhf.trainer.models.attention import attention_options
from kfp_rlhf.trainer.models.grouped import experts_options
from kfp_rlhf.trainer.models.source import ModelSource
from kfp_rlhf.trainer.models.vocabulary import add_tokens, initialise_embeddings

# We check what its loading reports would say, and show our own progress.
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


class Pretrained:
    def __init__(
        self,
        source: ModelSource,
        max_length: int,
        chat_template: str = "auto",
        added_tokens: Sequence[str] = (),
        fallback_template: str = templates.DEFAULT,
    ) -> None:
        self.uri, self._trusted = source.uri, source.trusted
        self._address = {"pretrained_model_name_or_path": str(source.fetch()), "revision": source.revision}
        with self._explained():
            self.config = AutoConfig.from_pretrained(**self._address, trust_remote_code=self._trusted)
            self.tokenizer = AutoTokenizer.from_pretrained(**self._address, trust_remote_code=self._trusted)
        if not self._trusted and vars(self.config).pop("auto_map", None):
            say(f"{self.uri} brings its own code, but without trust_remote_code it runs on that of transformers.")
        if not hasattr(self.tokenizer, "backend_tokenizer") or self.tokenizer.vocab_size <= len(
            self.tokenizer.all_special_ids
        ):
            raise InputError(f"{self.uri} has no usable tokenizer. Put its tokenizer.json beside the weights.")

        if getattr(self.config, "quantization_config", None):
            raise InputError(
                f"{self.uri} is quantized, and cannot be loaded in fp32. Give the model that it came from."
            )
        vocabulary = getattr(self.config.get_text_config(), "vocab_size", self.tokenizer.vocab_size)
        if self.tokenizer.vocab_size > vocabulary:
            raise InputError(f"{self.uri} has {vocabulary} embeddings, too few for its tokenizer. Is that another's?")

        self.has_template = chat_template != "auto" or bool(self.tokenizer.chat_template)
        self._choose_template(templates.read_template(chat_template), fallback_template)
        self.new_tokens = add_tokens(self.tokenizer, added_tokens)
        self.renderer = Renderer(self.tokenizer, self._listed_stop_ids(), self._fitting(max_length))

    def is_a(self, suffix: str) -> bool:
        """Whether its weights were saved from a class such as `...ForSequenceClassification`."""
        return any(name.endswith(suffix) for name in self.config.architectures or ())

    def brings(self, auto_class: Any) -> bool:
        """Whether its own code, which the user trusts, has the class for this use."""
        return auto_class.__name__ in getattr(self.config, "auto_map", ())

    def shares_vocabulary(self, reader: "Pretrained") -> bool:
        """Whether `reader` takes every id of this model, and means the same by it. It may have more of its own."""
        ours, theirs = self.config.get_text_config().vocab_size, reader.config.get_text_config().vocab_size
        return bool(ours <= theirs and self.tokenizer.get_vocab().items() <= reader.tokenizer.get_vocab().items())

    def load(self, auto_class: Any, new_head: bool = False, **overrides: Any) -> tuple[PreTrainedModel, set[str]]:
        """The model, and the names of the weights that the checkpoint lacked, which only a new head may.

        Weights keep the type that they were stored in, and so stay a map of their file until a strategy places them.
        """
        config = copy.deepcopy(self.config)
        config.update({"dtype": None, **overrides})  # A configuration may name another type than the weights have.
        with self._explained():
            model, report = auto_class.from_pretrained(
                **self._address,
                **({} if self.brings(auto_class) else attention_options(self.config) | experts_options(self.config)),
                config=config,
                dtype="auto",
                use_kernels=False,  # Or transformers would fetch code from the hub, and run it.
                trust_remote_code=self._trusted,
                weights_only=True,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        fresh = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
        in_body = {name for name in fresh if name.startswith(f"{model.base_model_prefix}.") and "pooler" not in name}
        if lacking := in_body if new_head else fresh:
            raise InputError(f"{self.uri} has no weights of the right shape for {min(lacking)}, which it needs here.")
        # With a padding index, the stop token's embedding would not learn wherever it doubles as the pad token.
        model.get_input_embeddings().padding_idx = None
        initialise_embeddings(model, self.new_tokens)
        return model, fresh

    def _choose_template(self, chosen: str | None, fallback: str) -> None:
        tokenizer = self.tokenizer
        tokenizer.eos_token = tokenizer.eos_token or tokenizer.sep_token
        if tokenizer.eos_token is None:
            raise InputError(f"The tokenizer of {self.uri} has no end token, so a reply could not stop.")
        if chosen is None and tokenizer.chat_template:
            return
        template = fallback if chosen is None else chosen
        first = tokenizer("a").input_ids[0]
        adds_bos = first != tokenizer("a", add_special_tokens=False).input_ids[0]
        if adds_bos and template in (templates.DEFAULT, templates.PLAIN):
            tokenizer.bos_token = tokenizer.convert_ids_to_tokens(first)
            template = templates.BOS + template
        tokenizer.chat_template = template

    def _listed_stop_ids(self) -> list[int]:
        listed = [getattr(self.config.get_text_config(), "eos_token_id", None)]
        with contextlib.suppress(OSError, ValueError):
            name, revision = self._address.values()
            listed.append(GenerationConfig.from_pretrained(name, revision=revision).eos_token_id)
        ids = [id_ for entry in listed for id_ in (entry if isinstance(entry, list) else [entry])]
        return [id_ for id_ in ids if id_ is not None and 0 <= id_ < len(self.tokenizer)]

    def _fitting(self, max_length: int) -> int:
        positions = getattr(self.config.get_text_config(), "max_position_embeddings", None) or max_length
        if "roberta" in self.config.model_type:  # Its positions start after the padding index.
            positions -= 2
        if positions < max_length:
            say(f"{self.uri} takes at most {positions} tokens, which is below max_length.")
        return int(min(positions, max_length))

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (MemoryError, RuntimeError):
            raise
        except Exception as error:  # A damaged file makes the libraries fail in ways of all kinds.
            if not self._trusted and "trust_remote_code=True" in str(error):
                raise InputError(
                    f"{self.uri} needs Python code of its own to load. Read that code, and if you trust it, give "
                    "--trust-remote-code."
                ) from None
            if isinstance(error, pickle.UnpicklingError):
                raise InputError(
                    f"The pickled weights of {self.uri} are damaged, or hold more than tensors and so could run code. "
                    "Give them as safetensors."
                ) from None
            raise InputError(f"Cannot load {self.uri}: {type(error).__name__}: {first_line(error)}.") from None
