import { Document, IDerivation, SourceEachTag } from "flow/bank/tags-in-typescript.ts";

export class Derivation extends IDerivation {
  eachTag(read: { doc: SourceEachTag }): Document[] {
    const { tags, ...payment } = read.doc;
    return (tags ?? []).map((tag) => ({ ...payment, tag }));
  }
}
